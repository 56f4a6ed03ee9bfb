"""Copes with the signal handlers of the user's program, and notes a signal that tells it to stop.

A handler can raise at any point on the main thread. The usual choice for an alarm is
``TimeoutError``, which is an ``OSError``. Code that took it for the failure of its own system call
would swallow it, and the user's alarm would be lost. We tell the two apart by ``errno``: the system
always gives one, and a handler has no reason to.
"""

import io
import os
import sys
import threading
from functools import cache

from cuprum._host import native


def is_system_error(error: BaseException | None) -> bool:
    """Whether this is the failure of a system call, and not an ``OSError`` from a signal
    handler."""
    return isinstance(error, OSError) and error.errno is not None


@cache
class suppress_system_errors:
    """``contextlib.suppress(OSError)``, for code that may run on the caller's thread.

    It suppresses the ``other_kinds`` too, but never an ``OSError`` that has no ``errno``. An
    instance never changes, so all threads can share the one that ``cache`` keeps.
    """

    def __init__(self, *other_kinds: type[Exception]) -> None:
        self._other_kinds = other_kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError) and not isinstance(error, io.UnsupportedOperation):
            return error.errno is not None
        return isinstance(error, self._other_kinds)


received: list[int] = []
"""The first signal that each ``handle_signals`` block got, until that block is left.

The main thread changes this list, and any thread reads it. The handler appends to it before it
stops the active runs, and a new run becomes active before it reads the list. So a run that starts
at that very moment is either stopped by the handler or refuses to start.
"""


def signal_for_this_thread() -> int | None:
    """Return the signal that forbids this thread to start a run, if this program has had one.

    The main thread may still run commands, so that it can clean up.
    """
    # A slice is one step. The main thread could empty the list between a test and an index.
    if (latest := received[-1:]) and threading.current_thread() is not threading.main_thread():
        return latest[0]
    return None


def is_in_foreground() -> bool:
    """Whether our process group is in the foreground of a terminal.

    If so, a typed Ctrl-C goes to us and also to the children that share our group.
    """
    if sys.platform == "win32":
        return True
    with suppress_system_errors(), native.OwnedFile("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
