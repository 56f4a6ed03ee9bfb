"""Lets the caller of an unsupervised run see how it is going, without changing anything.

This needs pidfds and epoll, so it works only on Linux. See ``_core/early_ending.py``.
"""

import fcntl
import os
import resource
import sys
import termios
from collections.abc import Collection
from typing import Any

from cuprum._core.early_ending import Seen
from cuprum._host import native
from cuprum._host.native import select
from cuprum._host.signals import suppress_system_errors
from cuprum._system import processes


class ExitWatch:
    """Tells when a process exits, prints or closes a pipe. Only the run's caller uses it.

    Nobody is reading, so a pipe stays readable, and must not wake the caller again and again. An
    event loop gets an epoll, which reports only changes. It is never given the pipes themselves,
    since the supervisor may take the run over and close those at any moment. A blocking caller uses
    ``poll``, which is cheaper, and after a pipe's first output listens only for its end.
    """

    def __init__(self, pid: int, pipes: Collection[int], on_event_loop: bool) -> None:
        self._pidfd, self._is_epoll = native.owned(os.pidfd_open(pid)), on_event_loop
        queue: Any = select.epoll() if on_event_loop else select.poll()
        self._queue = queue
        self.descriptor: int = queue.fileno() if self._is_epoll else self._pidfd.fileno()
        """It is readable after the exit. An epoll is also readable when a pipe has changed."""
        self._queue.register(self._pidfd, select.POLLIN)
        for pipe in pipes:
            self._queue.register(pipe, select.POLLIN | (select.EPOLLET if on_event_loop else 0))
        self._ended: set[int] = set()
        self.unread = dict.fromkeys(pipes, 0)
        """How many bytes were waiting in each pipe when we last heard of it."""

    def look(self, seconds: float) -> Seen:
        """Wait up to ``seconds`` for something to happen, and return all that has so far."""
        has_exited = False
        for end, events in self._queue.poll(seconds if self._is_epoll else seconds * 1000):
            if end not in self.unread:
                has_exited = True
                continue
            if events & select.POLLIN or self.unread[end]:
                with suppress_system_errors():  # The supervisor may have just closed the pipe.
                    count = fcntl.ioctl(end, termios.FIONREAD, bytes(4))
                    self.unread[end] = int.from_bytes(count, sys.byteorder)
            if has_ended := events & select.POLLHUP:
                self._ended.add(end)
            if not self._is_epoll and not has_exited:  # Nobody looks again after the exit.
                self._queue.unregister(end) if has_ended else self._queue.modify(end, 0)
        return Seen(has_exited, len(self._ended), sum(self.unread.values()))

    def close(self) -> None:
        if self._is_epoll:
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
