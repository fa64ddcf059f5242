"""The Kubernetes API, and commands in a pod."""
