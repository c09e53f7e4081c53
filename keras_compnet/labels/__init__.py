"""Label files of every supported format: finding, reading and rewriting them."""
