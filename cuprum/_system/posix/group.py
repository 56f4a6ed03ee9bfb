"""A way to kill a process group whose leader has been reaped, without searching for its members.

Its number could pass to a stranger at any time. But when Linux is told to signal a group as a pipe
becomes readable, it remembers the group itself.
"""

import fcntl
import os
import signal
from contextlib import suppress

from cuprum._host import native


class GroupHandle:
    """For the supervisor's thread. Where the system lacks the means, it does nothing."""

    def __init__(self, group: int) -> None:
        self._ends: list[native.OwnedFile] = []
        with suppress(AttributeError, OSError):
            settings = {fcntl.F_SETSIG: signal.SIGKILL, fcntl.F_SETOWN: -group}
            ends = [*map(native.owned, native.os.pipe(), "rw")]
            for setting, value in settings.items():
                fcntl.fcntl(ends[0], setting, value)
            self._ends = ends

    def kill(self) -> None:
        if self._ends:
            fcntl.fcntl(self._ends[0], fcntl.F_SETFL, os.O_ASYNC)
            self._ends[1].write(b"!")
