"""Images that the library draws itself. Needs NumPy and Pillow, not Keras."""
