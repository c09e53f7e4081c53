"""The tables of `accuracy.py`."""
