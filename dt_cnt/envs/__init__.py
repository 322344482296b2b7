"""Environments, and the players that record built-in data in them."""
