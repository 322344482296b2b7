"""Episodes, the store (our HDF5 file of episodes), importers for other formats, and batches."""
