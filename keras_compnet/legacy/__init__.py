"""What only the files of earlier formats need. It is run, and never trained."""
