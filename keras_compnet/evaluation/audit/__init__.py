"""Judges every box of a data set with models that did not learn from it."""
