"""The Decision Transformer task: windows, model, emulator, play and data from the emulator."""
