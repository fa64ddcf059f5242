"""How ranks are started. Each file declares one launcher: its keys, its checks and its processes."""
