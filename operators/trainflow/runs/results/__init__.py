"""What a run produced, and how it reaches the store: checkpoints, side files and metrics."""
