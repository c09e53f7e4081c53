"""`CompNet`, and how it is built, trained, edited and saved."""
