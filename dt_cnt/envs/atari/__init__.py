"""The Atari emulator, scripted players, and replaying data to verify it."""
