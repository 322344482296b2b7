"""The one training loop, with its optimiser, devices and files."""
