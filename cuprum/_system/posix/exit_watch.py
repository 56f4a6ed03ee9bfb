"""Lets the caller of an unsupervised run see how it is going, without changing anything.

This needs pidfds and epoll, so it works only on Linux. See ``_core/early_ending.py``.
"""

import fcntl
import os
import resource
import sys
import termios
from collections.abc import Collection

from cuprum._core.early_ending import Seen
from cuprum._host import native
from cuprum._host.native import select
from cuprum._host.signals import suppress_system_errors
from cuprum._system import processes


class ExitWatch:
    """Tells when a process exits, first prints or closes a pipe.

    Only the run's caller uses and closes it.
    """

    def __init__(self, pid: int, pipes: Collection[int], on_event_loop: bool) -> None:
        self._pidfd = native.owned(os.pidfd_open(pid))
        self._poll = select.poll()
        self._queue = select.epoll() if on_event_loop else None
        self.descriptor = (self._queue or self._pidfd).fileno()
        """It is readable after the exit, and for an event loop also when a pipe has changed. A loop
        is never given the pipes themselves, since the supervisor may take the run over and close
        those at any moment."""
        for each in (self._pidfd.fileno(), *pipes):
            self._poll.register(each, select.POLLIN)
            if self._queue:
                # Nobody is reading, so a pipe stays readable. We ask to hear only when it changes.
                self._queue.register(each, select.EPOLLIN | select.EPOLLET)
        self._ended: set[int] = set()
        self.unread = dict.fromkeys(pipes, 0)
        """How many bytes were waiting in each pipe at its first output, and then at its end."""

    def look(self, seconds: float) -> Seen:
        """Wait up to ``seconds`` for something to happen, and return all that has so far."""
        has_exited = False
        if self._queue:  # This comes first, so that a change after our look wakes the loop again.
            self._queue.poll(0, len(self.unread) + 1)
        for descriptor, events in self._poll.poll(seconds * 1000):
            if descriptor not in self.unread:
                has_exited = True
                continue
            if events & select.POLLIN or self.unread[descriptor]:
                self._poll.modify(descriptor, 0)  # From now on we hear only of the pipe's end.
                with suppress_system_errors():  # The supervisor may have just closed the pipe.
                    count = fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))
                    self.unread[descriptor] = int.from_bytes(count, sys.byteorder)
            if events & select.POLLHUP:
                self._ended.add(descriptor)
                self._poll.unregister(descriptor)
        return Seen(has_exited, len(self._ended), sum(self.unread.values()))

    def close(self) -> None:
        if self._queue:
            self._queue.close()
        self._pidfd.close()


def new_exit_watch(pid: int, pipes: Collection[int], on_event_loop: bool) -> ExitWatch | None:
    """Return a watch on that process and its output pipes, or None if the system has none to give.

    A watch takes one descriptor more than the supervisor would. New descriptors get the lowest free
    number, so a high one tells us that this program may be running short of them. Where a stage's
    session is not quick to check, reaping it means a search, which is no work for the caller.
    """
    is_short = max(pipes, default=0) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
    if not is_short and hasattr(os, "pidfd_open") and processes.machine.keeps_session_ids:
        with suppress_system_errors():
            watch = ExitWatch(pid, pipes, on_event_loop)
            # The user's program could take a lower number for one of its standard streams.
            return watch if watch.descriptor > 2 else None
    return None
