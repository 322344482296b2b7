"""Making Gymnasium environments, one of our own, and the players of the built-in data."""
