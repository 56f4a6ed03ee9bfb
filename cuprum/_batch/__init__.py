"""``run_many``, which runs a batch of commands, a few at a time.

``runner`` is the main loop. ``job`` defines ``Job``, a target with its own options and
dependencies. ``admission`` checks whether one more run can safely join the batch.
``progress`` draws the bar.
"""
