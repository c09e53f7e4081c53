"""Box maths, and the records that cross packages."""
