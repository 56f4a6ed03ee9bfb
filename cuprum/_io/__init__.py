"""Moves a run's bytes on the caller's side, which means on any thread but the supervisor.

``input`` feeds the child from an iterable. ``subscription`` keeps a reader's position in the
output, and ``lines`` and ``frames`` cut that output into the pieces that a read returns.
``delivery`` and ``sinks`` write it to the user's files and callbacks. ``transforming`` prepares the
input and the output of a pipeline stage that is a Python function.
"""
