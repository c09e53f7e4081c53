"""Checks labelled boxes, fills in their occlusion, and applies the decisions that people make on the doubts."""
