"""What a node must do for particular tools: MPI, Slurm, Ascend devices, sshd, and those that start ranks."""
