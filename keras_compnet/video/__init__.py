"""Video files, tracking and overlays. Each module names what it needs of the `video` extra."""
