"""The watcher: a small process that stops the live runs if this program dies, however it dies.

It waits for a pipe from us to close, and only then reads what we have recorded of the runs.

- ``process.py`` runs in this program, and starts and ends the watcher.
- ``cleanup.py`` runs in the watcher after our death, and stops the runs.
- ``watcher.sh`` starts that Python code, and does what it can itself if Python fails.
- ``../records.py`` and ``../held.py`` pass the facts and the pipes from us to the watcher.
"""
