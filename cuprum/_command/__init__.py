"""What to run: commands, their arguments and environment, and how they are shown."""
