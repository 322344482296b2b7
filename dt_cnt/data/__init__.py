"""Episodes, the store, and the way from every outside format into it."""
