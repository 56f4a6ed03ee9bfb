"""The watcher: a small process that ends the live runs if the interpreter dies, however it dies.

It waits for a pipe from us to close, and only then reads what we have recorded of the runs.
"""
