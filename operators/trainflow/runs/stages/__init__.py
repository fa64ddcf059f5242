"""What the jobs before and after training share. Each is a child run, on the same lifecycle as training."""
