"""Every decision about signals, deadlines and outcomes, as functions that do no I/O.

Nothing here reads a clock or starts a thread, so tests can try every order in which things may
happen. Times and durations are integer nanoseconds, and ``None`` for a duration means "no limit".
The classes are immutable values that any thread may use, except ``Schedule`` in ``batch.py``, which
is changed in place, and ``Listing`` in ``membership.py``, which is made of plain dictionaries.

Start with ``reducer.py``, which is the life of a run. A *reducer* is a function that takes a state
and an *event* (something that has happened), and returns the next state and some *effects* (things
to do). The run's state is in ``state.py``, and its events and effects are in ``events.py``. The
*executor*, in ``_engine/executor.py``, supplies the events and carries out the effects. Once the
run has finished, ``verdict.py`` works out its outcome and its error. There are two smaller
reducers: ``meter.py`` decides when to measure a run's processes, and ``remote.py`` follows the
connection to a remote machine. Each of the other modules holds the rules for one subject.

The words that are used throughout:

- The *caller* is the code in the user's program that has started a run, or waits for it.
- A *stage* is a process, a Python function or a remote command that a run starts itself.
- A run's *tree* is its stages and all of their descendants.
- A *stray* is a process of the tree that is not a stage. It is a background *job* if it has stayed
  in its stage's session, and a *daemon* if it has left that session.
- A run's *mark* is its id in the environment variable ``CUPRUM_RUNS``. The whole tree inherits the
  mark, so we can recognise a process whose parent has exited.
- A *search* goes through the machine's processes to find those of a tree.
- To *terminate* a process is to send it the stop signal, which it may handle. To *kill* it is to
  send it SIGKILL.
- ``grace`` is how long a terminated process gets before it is killed. ``drain`` is how long we wait
  for pipes and strays after the stages have ended, and for everything after a kill.
"""
