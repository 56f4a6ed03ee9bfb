"""The caller's side of a run: planning it, starting it, waiting for it and building its result."""
