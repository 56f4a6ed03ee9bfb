"""The real operating systems."""
