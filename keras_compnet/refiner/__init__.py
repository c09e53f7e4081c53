"""Fits the head's coarse map to the outlines in the image."""
