"""Environments, and the scripted behaviour policies that record the built-in data."""
