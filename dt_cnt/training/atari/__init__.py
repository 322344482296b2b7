"""Atari as a kind of run: its presets, its data, and the DQN that collects more."""
