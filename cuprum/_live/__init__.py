"""Processes that the caller talks to while they run: ``start`` and ``detach``."""
