"""Helpers for living inside the user's program, whatever that program does.

Its signal handlers can raise at any point, it can fork at any moment, and it may have let gevent or
eventlet patch the standard library. Nothing in this package knows about runs.
"""
