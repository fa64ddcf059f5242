"""Fills in the `{{ }}` templates of a model file."""
