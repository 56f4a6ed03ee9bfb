"""A quick look at a process's descendants, cheap enough to take just before a signal."""

import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

HAS_CHILD_LISTS = os.path.exists("/proc/thread-self/children")


def descendants_outside(leader: int) -> list[int]:
    """The descendants of ``leader`` that are not in the process group that it leads."""
    children_of = _child_lister()
    outside, seen, waiting = [], {leader}, [leader]
    while waiting:
        for pid in children_of(waiting.pop()):
            if pid not in seen:
                seen.add(pid)
                waiting.append(pid)
                with suppress(OSError):
                    if os.getpgid(pid) != leader:
                        outside.append(pid)
    return outside


def _child_lister() -> Callable[[int], list[int]]:
    if HAS_CHILD_LISTS:
        with suppress(ImportError):  # Python can be built without ctypes.
            from cuprum._system.posix.procfs import children

            return children
    return _SNAPSHOT.children


class _Snapshot:
    """Elsewhere, every process has to be asked for its parent. A crowd of timeouts shares that."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        self._stale_at = 0.0

    def children(self, pid: int) -> list[int]:
        if time.monotonic() >= self._stale_at:
            import psutil

            began = time.monotonic()
            self._children = defaultdict(list)
            for other in psutil.pids():
                with suppress(psutil.Error):
                    self._children[psutil.Process(other).ppid()].append(other)
            now = time.monotonic()
            self._stale_at = now + (now - began)
        return self._children.get(pid, [])


_SNAPSHOT = _Snapshot()
