"""Maths, argument checks and types."""
