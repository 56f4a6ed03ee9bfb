"""Which of Linux's processes are young, without reading the start time of each on every search.

Neither shortcut takes it on trust that a pid is used once, or that pids come in order.

- Linux drops a process's directory when it is reaped, and gives that of the pid's next holder a new
  inode number. So a start time can be remembered by the inode, which a listing of /proc shows.
- Linux counts the processes and threads that it creates. We look for those since the last look
  among the pids handed out since then. If all of them are there, no listing is needed.
"""

import os
from typing import NamedTuple

from cuprum._host import native
from cuprum._system.processes.proc_files import TICKS, read, status
from cuprum._system.processes.table import Identities

IS_SUPPORTED = all(
    os.access(f"/proc/self/{name}", os.F_OK) for name in ("smaps_rollup", "timerslack_ns")
)
"""A system that only imitates Linux lacks these files, and may number its inodes in any way."""

_UNKNOWN_INODE = 1
_MOST_NEW_PIDS = 64


class _Count(NamedTuple):
    """The system's counters at one moment."""

    tick: int
    created: int
    last_pid: int


class RecentProcesses:
    """Any thread may ask. Each replaces what is remembered as a whole, so the last one wins."""

    def __init__(self) -> None:
        self._by_inode: dict[tuple[str, int], int] = {}
        self._latest: tuple[_Count | None, dict[int, int]] = None, {}
        """The counters from just before it, and each pid's start in ticks (0 if not known)."""

    def pids_since(self, moment: float, but: Identities = frozenset()) -> list[int]:
        """The pids of the processes that started after that moment. Some may have ended since."""
        (before, starts), now = self._latest, _count()
        new = None if before is None or now is None else _created_between(before, now, starts)
        starts = self._list() if new is None else starts | new
        self._latest = now, starts
        tick = moment * TICKS
        return sorted(
            pid
            for pid, started in starts.items()
            if not started or (started >= tick and (pid, started / TICKS) not in but)
        )

    def _list(self) -> dict[int, int]:
        with os.scandir("/proc") as listing:
            keys = [(each.name, each.inode()) for each in listing if each.name.isdigit()]
        known, starts = self._by_inode, {}
        for key in keys:
            if not (started := known.get(key)):
                fields = status(f"/proc/{key[0]}")[1]
                started = int(fields[19]) if fields else 0
                if key[1] != _UNKNOWN_INODE:
                    known[key] = started
            starts[int(key[0])] = started
        if len(known) > 2 * len(keys):
            self._by_inode = {key: known[key] for key in keys if key in known}
        return starts


def _count() -> _Count | None:
    """In this order, whatever gets a pid after ``last_pid`` is not yet among the ``created``."""
    tick = int(native.time.clock_gettime(native.time.CLOCK_BOOTTIME) * TICKS)
    created, last_pid = _created(), read("/proc/sys/kernel/ns_last_pid")
    return _Count(tick, created, int(last_pid)) if created and last_pid else None


def _created() -> int:
    words = (read("/proc/stat") or b"").partition(b"\nprocesses ")[2].split(None, 1)
    return int(words[0]) if words else 0


def _created_between(before: _Count, now: _Count, old: dict[int, int]) -> dict[int, int] | None:
    """The new processes, or None if anything was created that cannot be accounted for."""
    if not 0 <= now.last_pid - before.last_pid <= _MOST_NEW_PIDS:
        return None
    found, starts = 0, {}
    for pid in range(before.last_pid + 1, now.last_pid + 1):
        fields = status(f"/proc/{pid}")[1]
        if fields and int(fields[19]) >= before.tick and pid not in old:
            found += 1
            if fields[35] != b"-1":  # Only a thread has -1 as its exit signal.
                starts[pid] = int(fields[19])
    # Other programs fork while we look. The counter is read again so that it covers all that we
    # found. Otherwise a process that is newer than the count could make up for one that we missed.
    return starts if found == _created() - before.created else None
