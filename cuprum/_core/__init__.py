"""Every decision about signals, deadlines and outcomes. No I/O, no clock, no threads.

Times and durations are integer nanoseconds. ``None`` for a duration means "no limit". All
classes here are immutable values, which any thread may use.

Start with ``reducer.py``, which is the life of a run. It takes the ``events``, keeps a ``state``
and returns ``effects``. ``verdict.py`` judges the final state. ``meter.py`` is a second reducer,
for runs whose tree has to be sampled. The other modules hold arithmetic that these call on.

The words that are used throughout:

- The *host* is the Python program that uses us.
- A *stage* is a process, or a Python function, that a run starts itself.
- A run's *tree* is its stages and all that descends from them.
- A *stray* is a process of the tree that is not a stage, such as a background job or a daemon.
- A run's *mark* is its id in an environment variable, which the whole tree inherits.
- A *search* goes through the machine's processes to find those of a tree.
"""
