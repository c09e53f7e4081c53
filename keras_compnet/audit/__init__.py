"""Checks labelled boxes, fills in their occlusion, and applies people's decisions on the doubtful labels."""
