"""How ranks start: from an attempt to the launch.json that the agent follows. Pure, and the same on every back end."""
