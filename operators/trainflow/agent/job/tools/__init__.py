"""What a node must do for particular tools: MPI, Ascend devices, sshd, and those that start ranks themselves."""
