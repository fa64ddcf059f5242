"""Builds a model's virtual environment under the cluster's root, once for each content, and finds it again."""
