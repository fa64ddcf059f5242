"""Lists the files that a program wrote, and reads just enough of each to describe it."""
