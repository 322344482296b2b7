"""Running a grid of training runs (`dt-cnt sweep`), listing runs, and comparing them."""
