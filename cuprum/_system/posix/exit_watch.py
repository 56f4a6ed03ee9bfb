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
    """One descriptor that becomes readable when a process exits, prints or closes a pipe.

    Only the run's caller uses and closes it. An event loop is given this descriptor and never the
    pipes themselves, since the supervisor may take the run over and close those at any moment.
    """

    def __init__(self, pid: int, pipes: Collection[int]) -> None:
        self._pidfd = native.owned(os.pidfd_open(pid))
        self._queue = select.epoll()
        self.descriptor = self._queue.fileno()
        self._queue.register(self._pidfd, select.EPOLLIN)
        for pipe in pipes:
            # Nobody is reading, so a pipe stays readable. We ask to hear only when it changes.
            self._queue.register(pipe, select.EPOLLIN | select.EPOLLET)
        self._ended: set[int] = set()
        self.unread = dict.fromkeys(pipes, 0)
        """How many bytes were waiting in each pipe when it last changed."""

    def look(self, seconds: float) -> Seen:
        """Wait up to ``seconds`` for something to happen, and return all that has so far."""
        has_exited = False
        for descriptor, events in self._queue.poll(seconds, len(self.unread) + 1):
            if descriptor not in self.unread:
                has_exited = True
                continue
            if events & select.EPOLLHUP:
                self._ended.add(descriptor)
            if events & select.EPOLLIN:
                with suppress_system_errors():  # The supervisor may have just closed the pipe.
                    count = fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))
                    self.unread[descriptor] = int.from_bytes(count, sys.byteorder)
        return Seen(has_exited, len(self._ended), sum(self.unread.values()))

    def close(self) -> None:
        self._queue.close()
        self._pidfd.close()


def new_exit_watch(pid: int, pipes: Collection[int]) -> ExitWatch | None:
    """Return a watch on that process and its output pipes, or None if the system has none to give.

    A watch takes one descriptor more than the supervisor would. New descriptors get the lowest free
    number, so a high one tells us that this program may be running short of them. Where a stage's
    session is not quick to check, reaping it means a search, which is no work for the caller.
    """
    is_short = max(pipes, default=0) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8
    if not is_short and hasattr(os, "pidfd_open") and processes.machine.keeps_session_ids:
        with suppress_system_errors():
            watch = ExitWatch(pid, pipes)
            # The user's program could take a lower number for one of its standard streams.
            return watch if watch.descriptor > 2 else None
    return None
