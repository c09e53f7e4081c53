"""Finds fences in the pixels, and inpaints them before the backbone runs."""
