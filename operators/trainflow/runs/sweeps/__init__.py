"""A sweep: choosing trials, driving each as a child run, pruning and ranking them."""
