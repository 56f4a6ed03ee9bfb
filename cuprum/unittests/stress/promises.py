"""Checks the promises from outside: by a run's events, and by what this process still holds.

A call that no exception has interrupted leaves nothing at all. One that was ``interrupted`` leaves
no live process and no temporary file, but it may lose a descriptor, a zombie or one event.
"""

import gc
import logging
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress

import psutil

from cuprum._system.engines import retire_idle_supervisors
from cuprum.events import Finished, Signalled

MARK = "CUPRUM_STRESS_MARK"
_HAS_CHILD_LISTS = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


class Broken(Exception):
    """A promise was not kept."""


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


def results_in(events, interrupted=False):
    """The result of each run, once its events have been found to be in order."""
    runs = defaultdict(list)
    for event in list(events):
        runs[event.run_id].append(event)
    for run in runs.values():
        story = " ".join(type(event).__name__ for event in run)
        ends = sum(isinstance(event, Finished) for event in run)
        require(ends == 1 or (interrupted and not ends), f"a run finished {ends} times: {story}")
        require(not ends or isinstance(run[-1], Finished), f"events came after Finished: {story}")
        sent = [
            (event.stage, event.signal)
            for event in run
            if isinstance(event, Signalled) and event.stage is not None
            if event.signal != signal.SIGCONT
        ]
        counts = Counter((stage, number == signal.SIGKILL) for stage, number in sent)
        require(set(counts.values()) <= {1}, f"a stage was stopped or killed twice: {sent}")
    return [run[-1].result for run in runs.values() if isinstance(run[-1], Finished)]


@contextmanager
def observers_errors():
    """What is logged as the failure of an observer. A handler's ``Exception`` that lands inside an
    observer's call cannot be told from one, so it never reaches the caller."""
    errors, handler = [], logging.Handler(logging.ERROR)
    handler.handle = lambda record: errors.append(record.exc_info[1])
    logging.getLogger("cuprum").addHandler(handler)
    try:
        yield errors
    finally:
        logging.getLogger("cuprum").removeHandler(handler)


def mark_descendants():
    os.environ[MARK] = os.urandom(8).hex()


def marked():
    """Our descendants, orphans included. It looks at every process, so it is slow."""
    found = []
    for pid in set(psutil.pids()) - {os.getpid()}:
        with suppress(psutil.Error, OSError):
            if psutil.Process(pid).environ().get(MARK) == os.environ[MARK]:
                found.append(pid)
    return found


def kill_marked():
    for pid in marked():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def children():
    """Zombies too."""
    if not _HAS_CHILD_LISTS:
        return [child.pid for child in psutil.Process().children()]
    pids = []
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError), open(f"/proc/self/task/{thread}/children", "rb", 0) as listing:
            pids += map(int, listing.read().split())
    return pids


def describe(pid):
    try:
        process = psutil.Process(pid)
        # For an instant during its exec, a process has no command line.
        # Before that it has ours, and a new supervisor's watcher may not have got further.
        for _ in range(2000):
            argv = process.cmdline()
            if argv not in ([], sys.orig_argv) or process.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.001)
    except psutil.ZombieProcess:
        argv = None
    except psutil.NoSuchProcess:
        return f"process {pid} (gone since)"
    return f"process {pid} ({' '.join(argv or ['a zombie'])})"


def require_no_process(pids, *, zombies_too):
    """For while the supervisor may be up, and its watcher with it."""
    left = [each for each in map(describe, pids) if "cuprum-watcher" not in each]
    left = [each for each in left if zombies_too or not each.endswith(("zombie)", "gone since)"))]
    require(not left, f"left as the call ended: {', '.join(left)}")


def require_no_temporary_file(folder, expected=()):
    left = set(os.listdir(folder)).difference(expected)
    require(not left, f"files left: {sorted(left)}")


def descriptors():
    held = set()
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            held.add((number, os.fstat(number).st_ino))
    return held


class Baseline:
    """The descriptors and threads of this process while no run has any."""

    def __init__(self):
        self._process = psutil.Process()
        self._descriptors = descriptors()
        self._threads = self._process.num_threads()

    def require_back(
        self, patience, *, retire=retire_idle_supervisors, orphans=False, interrupted=False
    ):
        """What an interruption may lose is written off, so that it counts against no later run."""
        began = time.monotonic()
        while True:
            retire()
            if interrupted and self._process.num_threads() <= self._threads:
                self._write_off()
            left = [describe(pid) for pid in {*children(), *(marked() if orphans else ())}]
            for number, _ in sorted(descriptors() - self._descriptors):
                with suppress(FileNotFoundError):  # It has just been closed.
                    left.append(f"descriptor {number} ({os.path.realpath(f'/dev/fd/{number}')})")
            if (threads := self._process.num_threads() - self._threads) > 0:
                left.append(f"{threads} more threads")
            if not left:
                return
            waited = time.monotonic() - began
            require(waited < patience, f"left after the supervisor's time: {', '.join(left)}")
            if waited > 0.3:
                gc.collect()
            time.sleep(min(0.05, 0.0001 + waited / 4))

    def _write_off(self):
        """Only once the supervisor has gone, since until then a zombie may be its to reap."""
        self._descriptors = descriptors()
        for pid in children():
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
