"""New runs that follow an earlier one: a resume goes on from its checkpoint, and a rerun repeats it."""
