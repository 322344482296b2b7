"""What runs many trainings or plays, and compares them."""
