"""Durable runs, which go on after the program that started them has exited.

``submit.py`` hands a run to a new process, the *monitor* (``monitor.py``). The monitor writes the
output (``logs.py``) and the result (``stored_result.py``) into the run's directory
(``directory.py``). Any process can then read them through a ``DurableRun`` (``handle.py``).
"""
