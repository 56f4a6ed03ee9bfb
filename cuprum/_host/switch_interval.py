"""Gets the supervisor its turns sooner, for a moment, beside a thread that is running Python code.

A thread that comes back from a system call waits for the GIL for one *switch interval*, 5 ms by
default, before it may interrupt the holder. Stopping a run takes dozens of system calls, and a
search takes several for each process. So beside a busy thread, close deadlines would queue up by
hundreds of milliseconds, and a search could outlast ``drain``.

The interval belongs to the whole interpreter. We therefore shorten it only once a timer has shown
that it is being waited for, and soon put it back.
"""

import sys

SHORT = 0.0002


class SwitchInterval:
    """For one supervisor's thread, or for a child that was forked from its process."""

    def __init__(self) -> None:
        self._hosts = self._ours = 0.0

    def shorten(self, lateness: int) -> bool:
        """Whether it has just done so. ``lateness`` is that of a timer, in nanoseconds."""
        interval = sys.getswitchinterval()
        if self._ours or interval <= 2 * SHORT or lateness < interval * 1e9:
            return False
        self._hosts = interval
        sys.setswitchinterval(SHORT)
        self._ours = sys.getswitchinterval()  # It is rounded.
        return True

    def restore(self) -> None:
        if sys.getswitchinterval() == self._ours:  # Otherwise the host has set its own meanwhile.
            # The interpreter rounds down to microseconds, which would lose one now and then.
            sys.setswitchinterval(self._hosts + 1e-7)
        self._ours = 0.0
