"""The engine that new runs go to: the real one, unless a simulation stands in."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cuprum._engine.supervisor import Engine, ThreadedEngine
from cuprum._host import forks

if sys.platform == "win32":
    from cuprum._system.windows.system import WindowsSystem as HostSystem
else:
    from cuprum._system.posix.watcher.process import WatchedSystem as HostSystem

_real = ThreadedEngine(HostSystem)
_stand_ins: list[Engine] = []
retire_idle_supervisors = _real.retire_idle_supervisors
supervisor_threads = _real.threads
# Otherwise our exit would wake an idle watcher, only for it to find nothing to do.
atexit.register(retire_idle_supervisors)


def current_engine() -> Engine:
    # A slice is one step, so another thread cannot empty the list between a test and an index.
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
