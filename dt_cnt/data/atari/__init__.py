"""Code that only Atari data needs: game names, frame preprocessing and storage, and downloads."""
