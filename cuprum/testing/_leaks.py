"""Finds the processes, descriptors and threads that a piece of code left behind."""

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from cuprum._engine.plan import MARK_VARIABLE
from cuprum._system import processes
from cuprum._system.engines import retire_idle_supervisors, supervisor_threads


@contextmanager
def no_leaks(timeout: float = 5.0) -> Iterator[None]:
    """Check that a ``with`` block leaves no process, file descriptor or thread behind.

    It raises ``AssertionError`` if any that the block created is still there ``timeout`` seconds
    after the block ends.

    During the block, your program's environment holds a unique id, which every process that it
    starts inherits. So cuprum recognises even a process whose parent has exited.
    """
    mark = f"leak-check-{os.urandom(8).hex()}"
    marks = os.environ.get(MARK_VARIABLE)
    retire_idle_supervisors()
    older_pids, before = set(psutil.pids()), _resources()
    os.environ[MARK_VARIABLE] = f"{marks or ''} {mark}".lstrip()
    try:
        yield
    finally:
        os.environ.pop(MARK_VARIABLE, None)
        os.environ.update({MARK_VARIABLE: marks} if marks else {})
    deadline, pause = time.monotonic() + timeout, 0.02
    retire_idle_supervisors()
    while leaks := (_resources() - before) | _new_processes(mark, older_pids):
        if time.monotonic() > deadline:
            raise AssertionError(f"left behind: {', '.join(sorted(leaks))}")
        # Garbage may be all that keeps a descriptor open. A collection holds the GIL, so the pauses
        # have to grow, or a thread that is trying to end might never get to run.
        gc.collect()
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def _new_processes(mark: str, older_pids: set[int]) -> set[str]:
    """Describe the processes that are children of ours or have the mark.

    Those in ``older_pids`` are skipped. They cannot have the mark, and reading a process is slow.
    """
    found = set()
    for pid in set(psutil.pids()) - older_pids:
        with suppress(psutil.Error, OSError):
            if psutil.Process(pid).ppid() == os.getpid() or mark in processes.machine.marks(pid):
                found.add(f"process {pid}")
    return found


def _resources() -> set[str]:
    """Describe this program's threads and open descriptors, in strings that can be compared.

    A descriptor's inode is included, so that a number which is reused for another file looks new.
    """
    # pytest's plugins may start threads of their own at any moment.
    threads = [each for each in threading.enumerate() if not each.name.startswith("pytest")]
    held = {f"thread {thread.name} ({thread.ident})" for thread in threads}
    # The supervisor is a raw thread, which ``threading`` does not list.
    held |= {f"thread {ident} of the supervisor" for ident in supervisor_threads()}
    if sys.platform != "win32":
        for name in os.listdir("/dev/fd"):
            with suppress(OSError):  # The listing's own descriptor is closed by now.
                held.add(f"descriptor {name} (inode {os.fstat(int(name)).st_ino})")
    return held
