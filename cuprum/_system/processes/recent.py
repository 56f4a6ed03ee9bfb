"""Lists Linux's young processes, without reading the start time of each on every search.

There are two shortcuts. Neither assumes that a pid is used only once, or that pids come in order.
Both need the real Linux, since an imitation may number its inodes in any way.

- Linux drops a process's directory when it is reaped, and the directory of the pid's next holder
  gets a new inode number. So a start time can be cached by the inode, which a listing of /proc
  shows at no extra cost.
- Linux counts the processes and threads that it creates, and shows the last pid that it handed out.
  We try each pid that was handed out since our previous call. If we find as many new processes and
  threads as the count has grown by, we have them all, and need not list /proc.
"""

import os
from typing import NamedTuple

from cuprum._host import native
from cuprum._system.processes.proc_files import TICKS, read, read_stat
from cuprum._system.processes.table import Identities

_UNKNOWN_INODE = 1
"""What a listing shows when the kernel has no inode for an entry. It identifies no process."""
_MOST_NEW_PIDS = 64
"""If more pids than this have been handed out, we list /proc and do not try each."""


class _Count(NamedTuple):
    """The system's counters at one moment."""

    tick: int
    """The time, in clock ticks since boot."""
    created: int
    """How many processes and threads have been created since boot."""
    last_pid: int


class RecentProcesses:
    """A cache of the start times of the machine's processes.

    Several searches may use it at once from different threads, with no lock:

    - ``_latest`` is read and replaced as one tuple, whose dict is never changed afterwards. So the
      counters always belong with the start times. If two threads race, the last to store wins. That
      may be the older pair, which only leaves the next call more pids to try. With two attributes,
      newer counters could be paired with older times, and we would miss a process.
    - ``_by_inode`` is only added to, or replaced as a whole. An entry that is lost in a race is
      simply read again.
    """

    def __init__(self) -> None:
        self._by_inode: dict[tuple[str, int], int] = {}
        """Each start time in ticks, by the name and the inode of the process's directory."""
        self._latest: tuple[_Count | None, dict[int, int]] = None, {}
        """The result of the latest call: the counters as they were just before it read any process,
        and each pid's start time in ticks (0 if not known)."""

    def pids_since(self, moment: float, skip: Identities = frozenset()) -> list[int]:
        """Return the pids of the processes that started after ``moment``, except those in ``skip``.

        Some may have ended since. A process whose start time is not known is included.
        """
        # The counters are read before the processes. So a process that starts while we read is
        # counted as new by the next call, whether or not we see it now.
        (before, starts), now = self._latest, _count()
        new = None if before is None or now is None else _created_between(before, now, starts)
        starts = self._list() if new is None else starts | new
        self._latest = now, starts
        tick = moment * TICKS
        return sorted(
            pid
            for pid, started in starts.items()
            if not started or (started >= tick and (pid, started / TICKS) not in skip)
        )

    def _list(self) -> dict[int, int]:
        """List /proc, and return each pid's start time. Only a process that is new has to be
        read."""
        with os.scandir("/proc") as listing:
            keys = [(each.name, each.inode()) for each in listing if each.name.isdigit()]
        known, starts = self._by_inode, {}
        for key in keys:
            if not (started := known.get(key)):
                fields = read_stat(f"/proc/{key[0]}")[1]
                started = int(fields[19]) if fields else 0
                if key[1] != _UNKNOWN_INODE:
                    known[key] = started
            starts[int(key[0])] = started
        # Most of the cached processes have ended, so we keep only those that are still listed.
        if len(known) > 2 * len(keys):
            self._by_inode = {key: known[key] for key in keys if key in known}
        return starts


def _count() -> _Count | None:
    """Read the system's counters, or return None if they are hidden.

    ``created`` is read before ``last_pid``. So a process that gets a later pid than ``last_pid`` is
    not yet counted in ``created``, and the next call expects to find it.
    """
    tick = int(native.time.clock_gettime(native.time.CLOCK_BOOTTIME) * TICKS)
    created, last_pid = _created(), read("/proc/sys/kernel/ns_last_pid")
    return _Count(tick, created, int(last_pid)) if created and last_pid else None


def _created() -> int:
    words = (read("/proc/stat") or b"").partition(b"\nprocesses ")[2].split(None, 1)
    return int(words[0]) if words else 0


def _created_between(before: _Count, now: _Count, old: dict[int, int]) -> dict[int, int] | None:
    """Return the start times of the processes that were created between two counts, by pid.

    Return None if we cannot account for all that was created, so that /proc has to be listed.
    """
    if not 0 <= now.last_pid - before.last_pid <= _MOST_NEW_PIDS:
        return None
    found, starts = 0, {}
    for pid in range(before.last_pid + 1, now.last_pid + 1):
        fields = read_stat(f"/proc/{pid}")[1]
        if fields and int(fields[19]) >= before.tick and pid not in old:
            found += 1
            if fields[35] != b"-1":  # Only a thread has -1 as its exit signal.
                starts[pid] = int(fields[19])
    # Other programs fork while we look. The counter is read again so that it covers all that we
    # found. Otherwise a process that is newer than the count could make up for one that we missed.
    return starts if found == _created() - before.created else None
