"""Supervises a job. Every node runs `keeper`, which runs `node`. The first node also runs `leader`."""
