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
        self._ends = [*descriptors.own(*os.pipe())] if hasattr(fcntl, "F_SETSIG") else []
        # All but the owner is set beforehand: from the spawn until ``arm``, the child is not tied.
        if self._ends:
            self._set((fcntl.F_SETSIG, signal.SIGKILL), (fcntl.F_SETFL, os.O_ASYNC))

    def __bool__(self) -> bool:
        """Whether it can still be armed."""
        return bool(self._ends)

    def arm(self, owner: int) -> None:
        """``owner`` is a pid, or a group's id negated."""
        self._set((fcntl.F_SETOWN, owner))

    def _set(self, *settings: tuple[int, int]) -> None:
        try:
            for end in self._ends:
                for setting in settings:
                    fcntl.fcntl(end, *setting)
        except OSError:  # Gone already, or a sandbox that lacks these calls.
            self.untie()

    def untie(self) -> None:
        """Let go of the group, and leave it alive."""
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETFL, 0)
        self.cut()

    def cut(self) -> None:
        """This kills whatever is left of the group."""
        while self._ends:
            self._descriptors.close(self._ends.pop())


class Lifelines:
    """Keeps one whose group has gone, since making and cutting one costs a twentieth of a spawn."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._spare: list[Lifeline] = []

    def take(self) -> Lifeline:
        try:
            return self._spare.pop()
        except IndexError:
            return Lifeline(self._descriptors)

    def give_back(self, lifeline: Lifeline) -> None:
        if lifeline and not self._spare:
            self._spare.append(lifeline)
        else:
            lifeline.cut()

    def close(self) -> None:
        while self._spare:
            self._spare.pop().cut()
