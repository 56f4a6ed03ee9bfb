"""Linux's /proc.

psutil would do, but it needs the wall clock, which tests move, and files outside /proc/PID, which
hardened services hide. It also takes as long to import as all the rest of us.
"""

import os

from cuprum._core.idle import Work
from cuprum._engine.plan import MARK_VARIABLE
from cuprum._host import native
from cuprum._host.interrupts import ignoring, status_of
from cuprum._system.processes.table import Entry

_TICKS = os.sysconf("SC_CLK_TCK")
_MARK = f"\0{MARK_VARIABLE}=".encode()
_HAS_CHILD_LISTS = os.access("/proc/thread-self/children", os.F_OK)
_OUT_OF_REACH = (FileNotFoundError, ProcessLookupError, PermissionError)


class ProcTable:
    """The ProcessTable of Linux."""

    resolution = 1 / _TICKS

    def now(self) -> float:
        return native.time.clock_gettime(native.time.CLOCK_BOOTTIME)

    def pids(self) -> list[int]:
        if os.readlink("/proc/self") != str(os.getpid()):
            raise OSError("/proc belongs to another pid namespace")
        return [int(name) for name in os.listdir("/proc") if name.isdigit()]

    def entry(self, pid: int) -> Entry | None:
        name, fields = _status(pid)
        if not fields:
            return None
        parent, group, session = map(int, fields[1:4])
        # A process whose first thread has exited looks like a zombie, and runs on.
        zombie = fields[0] in b"ZX" and int(fields[17]) < 2
        return Entry(pid, parent, group, session, int(fields[19]) / _TICKS, zombie, name)

    def predates(self, entry: Entry, moment: float) -> bool:
        return 0 < entry.started < moment - self.resolution  # Some sandboxes give 0 for all.

    def marks(self, pid: int) -> list[str]:
        for _ in range(5):
            if environment := _read(f"/proc/{pid}/environ"):
                marks = (b"\0" + environment).partition(_MARK)[2].partition(b"\0")[0]
                return os.fsdecode(marks).split()
            # In the middle of exec, a process has no environment for a moment.
            if environment is None or _status(pid)[1][:1] not in ([b"R"], [b"D"]):
                break
            native.time.sleep(0.0005)
        return []

    def work(self, pid: int) -> Work:
        ticks = sum(map(int, _status(pid)[1][11:15]))
        written = (_read(f"/proc/{pid}/io") or b"").partition(b"wchar:")[2].split()[:1]
        return Work(ticks * 10**9 // _TICKS, sum(map(int, written)))

    def may_write_to(self, pid: int, file: tuple[int, int], is_regular: bool) -> bool:
        with ignoring(PermissionError):
            with ignoring(FileNotFoundError, ProcessLookupError):
                held = [status_of(f"/proc/{pid}/fd/{n}") for n in os.listdir(f"/proc/{pid}/fd")]
                return any(each and (each.st_dev, each.st_ino) == file for each in held)
            return False
        return True

    def children(self, pid: int, thread: int | None = None) -> list[int] | None:
        if not _HAS_CHILD_LISTS:
            return None
        lists = []
        with ignoring(*_OUT_OF_REACH):
            for each in [thread] if thread else os.listdir(f"/proc/{pid}/task"):
                lists.append(_read(f"/proc/{pid}/task/{each}/children") or b"")
        return [int(word) for words in lists for word in words.split()]


def _status(pid: int) -> tuple[str, list[bytes]]:
    """The name in /proc/PID/stat, which may hold anything, and the fields after it."""
    start, _, rest = (_read(f"/proc/{pid}/stat") or b"").rpartition(b")")
    return os.fsdecode(start.partition(b"(")[2]), rest.split()


def _read(path: str) -> bytes | None:
    """None if the process is gone or hidden. Any other error means that we could not look."""
    with ignoring(*_OUT_OF_REACH):
        descriptor = native.opened(native.os.open, path, os.O_RDONLY)
        return next(map(native.OwnedFile, descriptor)).readall()
    return None
