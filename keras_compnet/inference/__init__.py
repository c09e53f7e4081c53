"""From a fitted head to explanations, rejections and a serving graph."""
