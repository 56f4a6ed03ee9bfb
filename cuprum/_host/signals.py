"""Living with the program's signals: what their handlers raise, and whether one has come."""

import io
import os
import sys
import threading

from cuprum._host import native

# Tells an error of the operating system from one that a signal handler has raised.
#
# A handler can raise at any point of the main thread, and its usual choice, ``TimeoutError``, is an
# ``OSError``. Code that took that for the failure of its own system call would swallow it, and the
# caller's alarm would be lost. The system always gives an ``errno``, and a handler has no reason
# to.


def is_system_error(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno is not None


class suppress_system_errors:
    """``contextlib.suppress(OSError)``, for code that may run on the caller's thread.

    It suppresses the ``other_kinds`` too, but never an ``OSError`` that has no ``errno``.
    """

    def __init__(self, *other_kinds: type[Exception]) -> None:
        self._other_kinds = other_kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, OSError) and not isinstance(error, io.UnsupportedOperation):
            return error.errno is not None
        return isinstance(error, self._other_kinds)


# Whether the host has been told to stop, and who else has been told with it.

received: list[int] = []
"""The first signal that each ``handle_signals`` block got, until that block is left."""


def signal_for_this_thread() -> int | None:
    """The signal that forbids this thread to start a run, if the host has had one.

    The main thread may still run commands, so that it can clean up.
    """
    if (latest := received[-1:]) and threading.current_thread() is not threading.main_thread():
        return latest[0]
    return None


def owns_the_keyboard() -> bool:
    """Whether a typed Ctrl-C goes to our process group, and so to the children that share it."""
    if sys.platform == "win32":
        return True
    with suppress_system_errors(), native.OwnedFile("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
