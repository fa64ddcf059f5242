"""What no run needs: checking and cleaning a cluster, and finding, comparing, fetching and pruning runs."""
