"""Finding label files, and a module for each format with its `read` and `rewritten`."""
