"""The benchmark, its peers and the plain oracle. Only the commands that run them import this."""
