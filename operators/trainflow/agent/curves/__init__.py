"""Reads a run's curves where it trains: from logs, TensorBoard's events, CSV and JSON. Each byte is read once."""
