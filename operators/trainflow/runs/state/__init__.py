"""What the store holds about runs, and how it is saved: each run's record, and each model's bookmarks."""
