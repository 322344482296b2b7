"""What only Atari's data needs: its games, its frames and its download."""
