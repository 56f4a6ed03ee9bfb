"""One run, seen from the caller."""
