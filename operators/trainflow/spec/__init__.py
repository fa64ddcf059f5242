"""Model and cluster files: YAML in, frozen and validated data out."""
