"""A reader for each format of label file. Each gives a list of `Entry`."""
