"""The process table of macOS and the BSDs, read through psutil.

Times here are seconds since the machine's first process started (see ``_start_of``). The questions
that psutil cannot answer get the protocol's value for "not known".
"""

import errno
import os
import sys
from contextlib import suppress

import psutil

from cuprum._core.idle import Work
from cuprum._core.membership import UNKNOWN, Entry
from cuprum._core.usage import Counters
from cuprum._engine.plan import MARK_VARIABLE
from cuprum._host import native
from cuprum._host.files import status_of
from cuprum._host.signals import suppress_system_errors
from cuprum._system.processes.table import Identities, ProcessTable

_EXEC_TRIES = 20


class PsutilTable(ProcessTable):
    """The ProcessTable of macOS and the BSDs.

    For a process that is exiting or protected, psutil raises more kinds of error than it documents.
    One such process must not fail a whole search, so any error skips it. That could hide a psutil
    that does not work at all, so ``pids`` first checks that we can read our own process.
    """

    resolution = 1.0  # Some systems count from a boot time in whole seconds.
    counts_reaped = sys.platform != "darwin"  # On macOS, psutil gives 0 for children's times.
    keeps_session_ids = False

    def __init__(self) -> None:
        self._epoch = _start_of_first_process()
        self._starts: dict[int, float] = {}
        """A cache of this program's own start time. It is kept by pid, since a fork changes
        both."""

    def now(self) -> float:
        return native.time.time() - self._epoch

    def calibrate(self, child: int, moment: float) -> float:
        entry = self.entry(child)
        if entry is None or moment - 3 * self.resolution <= entry.started <= self.now():
            return moment
        # The system's clock has been set. The child has only just started, so its start time tells
        # us the present time. We err towards a ``now`` that is late, since with an early one a
        # stage's jobs would seem to have started after it was reaped, and we would miss them.
        self._epoch = native.time.time() - (entry.started + 2 * self.resolution)
        return entry.started

    def pids(self, since: float | None = None, skip: Identities = frozenset()) -> list[int]:
        if self.entry(os.getpid()) is None:
            raise OSError(errno.ENOTSUP, "psutil cannot examine our own process")
        return psutil.pids()

    def entry(self, pid: int) -> Entry | None:
        with suppress_system_errors(Exception):
            process = psutil.Process(pid)
            with process.oneshot():
                zombie = process.status() == psutil.STATUS_ZOMBIE
                parent, started, name = process.ppid(), _start_of(process), process.name()
            with suppress(psutil.Error):
                # A process whose first thread has exited looks like a zombie, and runs on.
                zombie = zombie and process.num_threads() < 2
            group = session = UNKNOWN
            # OpenBSD refuses these calls across sessions, and macOS refuses them for zombies.
            with suppress_system_errors():
                group, session = os.getpgid(pid), os.getsid(pid)
            return Entry(pid, parent, group, session, started, zombie, name)
        return None

    def predates(self, entry: Entry, moment: float) -> bool:
        """True only if the process is older than this program itself.

        Tests move the wall clock, so it is not safe to compare a start time with ``moment``.
        """
        return moment > 0 and entry.started < self._own_start() - self.resolution

    def _own_start(self) -> float:
        """When this program started. It is cached, or reading it would be half of a search's
        work."""
        if (pid := os.getpid()) not in self._starts:
            self._starts[pid] = _start_of(psutil.Process())
        return self._starts[pid]

    def marks(self, pid: int) -> list[str]:
        with suppress_system_errors(Exception):
            process = psutil.Process(pid)
            environment, tries = process.environ(), _EXEC_TRIES
            # In the middle of ``exec``, a process has no environment for a moment. One that is not
            # in ``exec`` is read once more, since it may have finished after our last read.
            while not environment and tries:
                tries = tries - 1 if _is_in_exec(process) else 0
                if tries:
                    native.time.sleep(0.0005)
                environment = process.environ()
            return environment.get(MARK_VARIABLE, "").split()
        return []

    def hides_marks(self, pid: int) -> bool:
        """True if the process is alive, and psutil is denied its environment.

        Apple's own programs show an empty environment instead, and we do not count that as hiding.
        macOS starts them all the time, as children of pid 1 that we could not tell from orphans.
        """
        with suppress(Exception):
            try:
                psutil.Process(pid).environ()
            except psutil.AccessDenied:
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    def could_descend_from_us(self, pid: int) -> bool:
        with suppress(Exception):
            return os.geteuid() == 0 or psutil.Process(pid).uids().real == os.getuid()
        return False

    def work(self, pid: int) -> Work:
        seconds, written = 0.0, 0
        # Under older gVisor, ``io_counters`` raises ValueError.
        with suppress_system_errors(Exception):
            process = psutil.Process(pid)
            seconds = sum(process.cpu_times()[:4])
            if hasattr(process, "io_counters"):  # macOS has none.
                written = process.io_counters().write_bytes
        return Work(round(seconds * 1e9), written)

    def can_write_to(self, pid: int, files: set[tuple[int, int]]) -> bool | None:
        """True or None, and never False: psutil lists only regular files, and not pipes."""
        with suppress_system_errors(Exception):
            held = filter(None, (status_of(each.path) for each in psutil.Process(pid).open_files()))
            return any((each.st_dev, each.st_ino) in files for each in held) or None
        return None

    def counters(self, pid: int) -> Counters:
        with suppress_system_errors(Exception):
            process = psutil.Process(pid)
            times, memory = process.cpu_times(), process.memory_info()
            own, reaped = round(sum(times[:2]) * 1e9), round(sum(times[2:4]) * 1e9)
            return Counters(own, reaped, getattr(memory, "pfaults", 0), 0, memory.rss)
        return Counters()

    def argv(self, pid: int) -> tuple[str, ...]:
        with suppress_system_errors(Exception):
            return tuple(psutil.Process(pid).cmdline())
        return ()


def _start_of(process: psutil.Process) -> float:
    """Return when a process started, in seconds after the machine's first process did.

    Once the clock has been set, psutil or the system shifts every start time, and not by the same
    amount for us as for our watcher. The difference between two start times stays as it was.
    """
    return round(process.create_time() - _start_of_first_process(), 6)


def _start_of_first_process() -> float:
    with suppress_system_errors(Exception):
        return psutil.Process(1).create_time()
    return 0  # A jail hides it.


def _is_in_exec(process: psutil.Process) -> bool:
    """True if the process seems to be in the middle of ``exec``.

    For that moment it has neither arguments nor an environment. We go by the arguments, since
    Apple's programs always hide their environment, and psutil always says that they are running.
    """
    is_busy = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return is_busy and process.pid != 0 and not process.cmdline()
