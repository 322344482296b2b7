"""One reader for each form in which users have image data."""
