"""Moves files between a node and object storage, by URLs that the controller has signed. No message ever holds one."""
