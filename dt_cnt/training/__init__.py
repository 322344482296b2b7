"""Offline RL training: from a store of episodes to batches, losses and a saved agent."""
