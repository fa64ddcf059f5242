"""Experiment trackers. The record is the truth, and a tracker gets a copy whenever it answers."""
