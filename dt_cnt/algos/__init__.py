"""The algorithms: a model, a loss and an actor each. They know no game and no file."""
