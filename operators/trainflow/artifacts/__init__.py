"""Datasets, code packages, checkpoints and the store. Files move through a `Remote`, the same on every back end."""
