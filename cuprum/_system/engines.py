"""Chooses the engine that serves new runs: the real one, unless a test has set up a simulation.

This is also where the real engine is made, and hooked into the interpreter's exit and its forks.
"""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cuprum._engine.supervisor import Engine, ThreadedEngine
from cuprum._host import forks

if sys.platform == "win32":
    from cuprum._system.windows.system import WindowsSystem as RealSystem
else:
    from cuprum._system.posix.watcher.process import WatchedSystem as RealSystem

_real = ThreadedEngine(RealSystem)
_stand_ins: list[Engine] = []
"""The simulations that are active. The latest gets the new runs."""
retire_idle_supervisors = _real.retire_idle_supervisors
supervisor_threads = _real.threads
# Retiring a supervisor ends its watcher. Otherwise our exit would wake the idle watcher, only for
# it to find nothing to do.
atexit.register(retire_idle_supervisors)


def current_engine() -> Engine:
    # Another thread may leave ``standing_in`` at any moment. Taking a slice is a single step,
    # whereas the list could be emptied between a test for emptiness and an index.
    return (_stand_ins[-1:] or [_real])[0]


@contextmanager
def standing_in(engine: Engine) -> Iterator[None]:
    """Send new runs to ``engine``. This applies to every thread, so that code under test cannot
    reach real processes by way of a thread pool."""
    _stand_ins.append(engine)
    try:
        yield
    finally:
        _stand_ins.remove(engine)


if sys.platform != "win32":
    os.register_at_fork(
        before=_real.before_fork,
        after_in_parent=forks.end_fork,
        after_in_child=_real.after_fork_in_child,
    )
