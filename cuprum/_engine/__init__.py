"""Applies the core's decisions to a system. It holds no policy and runs no user code."""
