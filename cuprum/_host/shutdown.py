"""Whether the host has been told to stop, and who else has been told with it."""

import os
import sys
import threading

from cuprum._host import native
from cuprum._host.system_errors import suppress_system_errors

signals: list[int] = []
"""The first signal that each ``handle_signals`` block got, until that block is left."""


def signal_for_this_thread() -> int | None:
    """The signal that forbids this thread to start a run, if the host has had one.

    The main thread may still run commands, so that it can clean up.
    """
    if (latest := signals[-1:]) and threading.current_thread() is not threading.main_thread():
        return latest[0]
    return None


def owns_the_keyboard() -> bool:
    """Whether a typed Ctrl-C goes to our process group, and so to the children that share it."""
    if sys.platform == "win32":
        return True
    with suppress_system_errors(), native.OwnedFile("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
