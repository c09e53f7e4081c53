"""A reader for each format of label file and, where the format has a field for occlusion, a writer."""
