"""Maths, argument checks, types and devices."""
