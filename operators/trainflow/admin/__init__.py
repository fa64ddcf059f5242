"""Commands that no run needs: checking a cluster, freeing its space, and finding runs."""
