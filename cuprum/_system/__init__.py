"""The real operating systems, behind the ``System`` protocol of ``_engine/system.py``.

The methods that implement a protocol are documented there, so their docstrings here say only what
is particular to one system. ``engines.py`` picks the package ``posix`` or ``windows``. The package
``processes`` reads the machine's process table for ``posix``. The other modules here serve both.

Some terms are used throughout:

- A *stage* is one command or function of a run's pipeline. A run's *tree* is its stages together
  with all their descendants.
- The *launch* opens a run's pipes and spawns its stages, on the caller's thread. The *supervisor*
  is our own thread, which serves every run from then on.
- An *end* is a descriptor of ours for a pipe, a pseudo-terminal or a file. An argument called
  ``ends`` is the list of all those that one run has open.
- A run's *mark* is its id, which its processes inherit in the variable ``CUPRUM_RUNS``.
- The *watcher* is a helper process that stops the runs if this program dies.
"""
