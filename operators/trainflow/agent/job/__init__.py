"""Supervises a job. Every node runs `keeper`, which runs `node`. One node also runs `leader`."""
