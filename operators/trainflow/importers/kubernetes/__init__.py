"""Reads the parts that all Kubernetes resources share: pods, their variables and their amounts."""
