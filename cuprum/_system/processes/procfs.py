"""The process table of Linux, read straight from /proc.

psutil would do, but it needs the wall clock, which tests move, and files outside /proc/PID, which
hardened services hide. It also takes as long to import as all the rest of cuprum.

In this file, ``fields[n]`` is field ``n + 3`` of /proc/PID/stat as proc(5) numbers them.
"""

import errno
import os
import stat
from contextlib import suppress

from cuprum._core.idle import Work
from cuprum._core.membership import Entry
from cuprum._core.usage import Counters
from cuprum._engine.plan import MARK_VARIABLE
from cuprum._host import native
from cuprum._host.files import mode_of, status_of
from cuprum._system.processes import proc_files, recent, sockets
from cuprum._system.processes.activity import activities
from cuprum._system.processes.proc_files import (
    GONE_OR_HIDDEN,
    IS_REAL_LINUX,
    TICKS,
    live_directory,
    open_file,
    read,
    read_stat,
)
from cuprum._system.processes.table import Identities, ProcessTable
from cuprum._system.processes.waits import waiting_for

_PAGE = os.sysconf("SC_PAGE_SIZE")
# Bits of a process's flags: PF_FORKNOEXEC, and then PF_EXITING and PF_KTHREAD.
_FORKED_WITHOUT_EXEC = 0x40
_EXITING_OR_KERNEL_THREAD = 0x4 | 0x200000
_EXEC_TRIES = 100
_MARK = f"\0{MARK_VARIABLE}=".encode()
_HAS_CHILD_LISTS = os.access("/proc/thread-self/children", os.F_OK)


class ProcTable(ProcessTable):
    """The ProcessTable of Linux."""

    resolution = 1 / TICKS
    counts_reaped = True
    keeps_session_ids = IS_REAL_LINUX  # gVisor frees the id as soon as its process is reaped.
    waiting_for = staticmethod(waiting_for)
    activities = staticmethod(activities)
    peak = staticmethod(proc_files.peak)
    unbacked = staticmethod(proc_files.unbacked)
    share = staticmethod(proc_files.share)
    traffic = staticmethod(sockets.traffic)

    def __init__(self) -> None:
        self._recent = recent.RecentProcesses()

    def now(self) -> float:
        return native.time.clock_gettime(native.time.CLOCK_BOOTTIME)

    def pids(self, since: float | None = None, skip: Identities = frozenset()) -> list[int]:
        if os.readlink("/proc/self") != str(os.getpid()):
            raise OSError(errno.ENOTSUP, "/proc belongs to another pid namespace")
        if since is None or not IS_REAL_LINUX:
            return [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return self._recent.pids_since(since - self.resolution, skip)

    def entry(self, pid: int) -> Entry | None:
        name, fields = read_stat(f"/proc/{pid}")
        if not fields:
            return None
        parent, group, session = map(int, fields[1:4])
        # A process whose first thread has exited looks like a zombie, though its other threads run
        # on. So we also check the number of threads.
        zombie = fields[0] in b"ZX" and int(fields[17]) < 2
        if fields[0] == b"Z" and not zombie:
            fields[21] = (read_stat(live_directory(pid))[1] or fields)[21]  # Its resident pages.
        faults, reaped_faults, major, reaped_major, *ticks = map(int, fields[7:15])
        counters = Counters(
            (ticks[0] + ticks[1]) * 10**9 // TICKS,
            (ticks[2] + ticks[3]) * 10**9 // TICKS,
            faults + major,
            reaped_faults + reaped_major,
            int(fields[21]) * _PAGE,
        )
        started, is_fork = int(fields[19]) / TICKS, bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        return Entry(pid, parent, group, session, started, zombie, name, counters, is_fork)

    def predates(self, entry: Entry, moment: float) -> bool:
        return 0 < entry.started < moment - self.resolution  # Some sandboxes give 0 for all.

    def marks(self, pid: int) -> list[str]:
        environment, tries = read(f"/proc/{pid}/environ"), _EXEC_TRIES
        if not environment:
            environment = read(f"{live_directory(pid)}/environ") or environment
        # In the middle of ``exec``, a process has no environment for a moment, so we wait for it. A
        # process that is not in ``exec`` is read once more, since it may have finished its ``exec``
        # after our last read.
        while environment == b"" and tries:
            tries = tries - 1 if _is_in_exec(pid) else 0
            if tries:
                native.time.sleep(0.0005)
            environment = read(f"{live_directory(pid)}/environ")
        marks = (b"\0" + (environment or b"")).partition(_MARK)[2].partition(b"\0")[0]
        return os.fsdecode(marks).split()

    def hides_marks(self, pid: int) -> bool:
        directory = live_directory(pid)
        try:
            open_file(f"{directory}/environ").close()
        except GONE_OR_HIDDEN as error:
            # An ordinary user is also refused the environment of a kernel thread, and of any
            # process for the moment in which it exits. Neither is hiding a mark.
            fields = read_stat(directory)[1]
            is_running = bool(fields) and not int(fields[6]) & _EXITING_OR_KERNEL_THREAD
            return is_running and isinstance(error, PermissionError)
        return False

    def could_descend_from_us(self, pid: int) -> bool:
        """Compare the process's real user and its control groups with ours.

        A set-user-id program keeps our real user, and only root's children can take another. A
        system service is a child of pid 1 just as an orphan is, but has a control group of its own.
        """
        directory = live_directory(pid)
        real_user = (read(f"{directory}/status") or b"").partition(b"\nUid:")[2].split()[:1]
        if os.geteuid() != 0 and real_user != [b"%d" % os.getuid()]:
            return False
        return read(f"{directory}/cgroup") == read("/proc/thread-self/cgroup")

    def work(self, pid: int) -> Work:
        ticks = sum(map(int, read_stat(f"/proc/{pid}")[1][11:15]))
        written = (read(f"{live_directory(pid)}/io") or b"").partition(b"wchar:")[2].split()[:1]
        return Work(ticks * 10**9 // TICKS, sum(map(int, written)))

    def can_write_to(self, pid: int, files: set[tuple[int, int]]) -> bool | None:
        with suppress(PermissionError):
            with suppress(FileNotFoundError, ProcessLookupError):
                directory = f"{live_directory(pid)}/fd"
                links = [f"{directory}/{each}" for each in os.listdir(directory)]
                # The mode of such a link says how the file was opened.
                writable = [k for k in links if mode_of(k, follow_links=False) & stat.S_IWUSR]
                held = filter(None, map(status_of, writable))
                return any((each.st_dev, each.st_ino) in files for each in held)
            return False
        return None

    def counters(self, pid: int) -> Counters:
        entry = self.entry(pid)
        return (entry and entry.counters) or Counters()

    def argv(self, pid: int) -> tuple[str, ...]:
        words = (read(f"{live_directory(pid)}/cmdline") or b"").removesuffix(b"\0")
        return tuple(map(os.fsdecode, words.split(b"\0"))) if words else ()

    def children(self, pid: int, thread: int | None = None) -> list[int] | None:
        if not _HAS_CHILD_LISTS:
            return None
        lists = []
        with suppress(*GONE_OR_HIDDEN):
            for each in [thread] if thread else os.listdir(f"/proc/{pid}/task"):
                lists.append(read(f"/proc/{pid}/task/{each}/children") or b"")
        return [int(word) for words in lists for word in words.split()]


def _is_in_exec(pid: int) -> bool:
    """True if the process is in the middle of ``exec``, and may have no environment yet.

    Linux sets the address of a program's code (``startcode``) only after its environment.
    """
    fields = read_stat(f"/proc/{pid}")[1]
    is_busy = bool(fields) and fields[0] in (b"R", b"D")
    return is_busy and fields[23] == b"0" and not int(fields[6]) & _EXITING_OR_KERNEL_THREAD
