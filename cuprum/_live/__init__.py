"""``start`` and ``detach``: *live* runs, which the user's program talks to while they go on.

``start.py`` begins and ends such a run, and ``process.py`` is the public handle on it. Each of the
other modules implements some of that handle's methods. Many of their functions return ``Steps``, a
generator of waits (see ``_run/waiting.py``), so that one implementation serves both the blocking
method and the async one. Times of type ``int`` are in nanoseconds.
"""
