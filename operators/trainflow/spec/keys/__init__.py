"""The keys of model and cluster files, each with its type and description."""
