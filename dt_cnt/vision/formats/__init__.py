"""Readers for the file formats in which image data sets are published."""
