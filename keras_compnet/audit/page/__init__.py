"""The page of doubts: one HTML file on which people correct the doubted boxes."""
