"""Datasets, code packages, checkpoints and the store. All of it is written once, against `Remote`."""
