"""Fitters, which take a network and data and return arrays, and what a running `fit` holds."""
