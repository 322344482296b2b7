"""Making Gymnasium environments, dt-cnt's own small tasks, and their built-in data."""
