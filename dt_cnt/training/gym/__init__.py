"""Any Gymnasium task as a kind of run: its presets and its data."""
