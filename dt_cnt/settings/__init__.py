"""Every setting, with its default and its limits. Nothing here imports torch."""
