"""The commands, a file for each. Torch is imported only once a command runs, so --help is quick."""
