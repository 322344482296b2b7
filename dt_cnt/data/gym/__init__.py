"""Data of any Gymnasium task: finding it, and a reader for each format."""
