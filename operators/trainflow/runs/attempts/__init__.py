"""One attempt on one cluster: plan it, submit it, watch it, and record how it ended."""
