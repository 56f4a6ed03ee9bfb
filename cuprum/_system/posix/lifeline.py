"""Has the Linux kernel kill a process group when the interpreter dies, even by SIGKILL.

When one end of a pipe closes, the other signals its owner. Which end closes first at our death is
not ours to choose, so both are armed. The kernel remembers the group itself, not its number, so a
reused id is never hit.
"""

import fcntl
import os
import signal

from cuprum._system.posix.descriptors import Descriptors


class Lifeline:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._ends = descriptors.own(*os.pipe()) if hasattr(fcntl, "F_SETSIG") else []
        # All but the owner is set beforehand: from the spawn until ``arm``, the child is not tied.
        if self._ends:
            self._set((fcntl.F_SETSIG, signal.SIGKILL), (fcntl.F_SETFL, os.O_ASYNC))

    def arm(self, owner: int) -> None:
        """``owner`` is a pid, or a group's id negated."""
        self._set((fcntl.F_SETOWN, owner))

    def _set(self, *settings: tuple[int, int]) -> None:
        try:
            for end in self._ends:
                for setting in settings:
                    fcntl.fcntl(end, *setting)
        except OSError:  # Gone already, or a sandbox that lacks these calls.
            self.disarm()
            self.cut()

    def disarm(self) -> None:
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)

    def cut(self) -> None:
        """Unless disarmed, this kills whatever is left of the group."""
        while self._ends:
            self._descriptors.close(self._ends.pop())
