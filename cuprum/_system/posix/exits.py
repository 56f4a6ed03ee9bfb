"""Notices that a child has exited: by pidfd, else by asking every so often."""

import os
import time
from contextlib import suppress

from cuprum._engine.system import Callback
from cuprum._system.posix.descriptors import Descriptors
from cuprum._system.posix.poller import Poller

_SHORTEST_GAP = 200_000
_LONGEST_GAP = 20_000_000
_GAP_PER_CHILD = 10_000


class ExitWatch:
    def __init__(self, descriptors: Descriptors, poller: Poller) -> None:
        self._descriptors = descriptors
        self._poller = poller
        self._pidfds: dict[int, int] = {}
        self._asked: dict[int, Callback] = {}
        self._asked_at = 0
        self._gap = _SHORTEST_GAP

    def add(self, pid: int, callback: Callback) -> None:
        if hasattr(os, "pidfd_open"):
            # Refused by old kernels and sandboxes, and when descriptors have run out.
            with suppress(OSError):
                (self._pidfds[pid],) = self._descriptors.own(os.pidfd_open(pid))
                try:
                    self._poller.watch(self._pidfds[pid], callback, False)
                except OSError:
                    self._descriptors.close(self._pidfds.pop(pid))
                    raise
                return
        self._asked[pid] = callback
        self.expect_exit()

    def remove(self, pid: int) -> None:
        self._asked.pop(pid, None)
        if (pidfd := self._pidfds.pop(pid, None)) is not None:
            self._poller.unwatch(pidfd)
            self._descriptors.close(pidfd)

    def expect_exit(self) -> None:
        """A spawn, a signal or the end of a pipe: ask often for a while."""
        self._gap = _SHORTEST_GAP

    def poll(self, timeout: int | None) -> list[Callback]:
        if not self._asked:
            return self._poller.wait(timeout)
        ask_at = self._asked_at + max(self._gap, _GAP_PER_CHILD * len(self._asked))
        delay = max(ask_at - time.monotonic_ns(), 0)
        ready = self._poller.wait(delay if timeout is None else min(timeout, delay))
        if (now := time.monotonic_ns()) >= ask_at:
            self._asked_at = now
            self._gap = min(self._gap * 2, _LONGEST_GAP)
            ready += self._asked.values()
        return ready
