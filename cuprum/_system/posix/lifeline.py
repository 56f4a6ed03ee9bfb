"""Has the Linux kernel kill a process group when the interpreter dies, even by SIGKILL.

When one end of a pipe closes, the other signals its owner. Which end closes first at our death is
not ours to choose, so both are armed. The kernel remembers the group itself, not its number, so a
reused id is never hit.
"""

import fcntl
import os
import signal

from cuprum._host.interrupts import ignoring
from cuprum._system.posix.pipes import open_pair


class Lifeline:
    """A launch arms it. Closing it with the run's other descriptors kills what is left."""

    def __init__(self, ends: list[int]) -> None:
        self._ends = open_pair(os.pipe, ends) if hasattr(fcntl, "F_SETSIG") else ()
        # All but the owner is set beforehand: from the spawn until ``arm``, the child is not tied.
        if self._ends:
            self._set(fcntl.F_SETSIG, signal.SIGKILL)
            self._set(fcntl.F_SETFL, os.O_ASYNC)

    def arm(self, owner: int) -> None:
        """``owner`` is a pid, or a group's id negated."""
        self._set(fcntl.F_SETOWN, owner)

    def untie(self) -> None:
        """Let go of the group, and leave it alive."""
        self._set(fcntl.F_SETFL, 0)

    def _set(self, setting: int, value: int) -> None:
        with ignoring(OSError):  # It is gone already, or a sandbox lacks these calls.
            for end in self._ends:
                fcntl.fcntl(end, setting, value)
