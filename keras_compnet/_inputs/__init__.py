"""Any source of data to checked `Batch` records."""
