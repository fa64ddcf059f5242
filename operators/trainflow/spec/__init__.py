"""Reads model and cluster files into validated, immutable data."""
