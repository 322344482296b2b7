"""The networks: the GPT, the MLP, the encoders and the critics."""
