"""Flags in, messages and exit codes out. Heavy imports wait until a command runs."""
