"""Kubeflow's training resources, one file for each kind."""
