"""Starts the watcher, replaces it if it dies, and ends it when it is no longer needed."""

import gc
import os
import signal
import sys
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

from cuprum._host import forks, native
from cuprum._host.files import nameless_file
from cuprum._system.posix.held import HeldEnds
from cuprum._system.posix.pipes import open_pair
from cuprum._system.posix.poller import Poller
from cuprum._system.posix.records import Records
from cuprum._system.posix.spawn import popen_class
from cuprum._system.posix.watcher import cleanup
from cuprum._system.posix.watcher.script import SCRIPT

_NAME = "cuprum-watcher"
_SHELL = "/bin/sh"
_RESTART_GAP = 100_000_000
# A shell starts in a millisecond, and holds little memory. It starts Python only if we die.
# The script comes in a file, so that its words do not show in a search of command lines.
_WAIT_IN_SHELL = """trap '' HUP INT QUIT TERM; read line; [ -r {0} ] && . {0}; exec "$@" """
_CLEAN_UP_IN_PYTHON = f"""import sys
sys.path += sys.argv[3:]
from {cleanup.__name__} import main
main(*map(int, sys.argv[2].split()))"""
_PACKAGE_PARENT = __file__.rsplit(os.sep, __name__.count(".") + 1)[0]

open_in_every_watcher: list[int] = []
"""Descriptors that are to stay open after our death, until the trees have been stopped."""


class Watcher:
    """The supervisor's handle on the watcher. If no watcher can start, runs go on without one."""

    def __init__(self, records: Records, held: HeldEnds, poller: Poller, null: int) -> None:
        self._records = records
        self._held = held
        self._poller = poller
        self._null = null
        self._pid: int | None = None
        self._ends: list[int] = []
        self._start_at = 0

    def keep_running(self) -> int | None:
        """Start a watcher if there is none. If that fails, return how soon to try again."""
        if self._pid is not None or self._records.file is None:
            return None
        if (now := native.time.monotonic_ns()) >= self._start_at:
            self._start_at = now + _RESTART_GAP
            with suppress(Exception):  # No process or descriptor to spare, or an audit hook.
                self._start(self._records.file.fileno())
        return self._start_at - now if self._pid is None else None

    def stop(self) -> None:
        """End the watcher and reap it. A later ``keep_running`` starts another."""
        if not self._reap() and self._pid is not None:
            with suppress(OSError):  # We have changed user, and closing the pipe has to do.
                os.kill(self._pid, signal.SIGKILL)
        self._close_pipe()
        forks.wait_briefly(self._reap)
        self._start_at = 0

    def forget(self) -> None:
        """In a forked child. It is the parent's watcher, so ``stop`` must only close our pipe."""
        self._pid = None

    def _start(self, records: int) -> None:
        forks.begin_launch(self)
        try:
            self._close_pipe()
            theirs, _ = open_pair(os.pipe, self._ends)
            python = find_python()
            held = self._held.descriptor
            passed = [records] if held is None else [records, held]
            self._pid = self._spawn(python, theirs, passed) if python else _fork(theirs, passed)
            native.os.close(self._ends.pop(0))
        finally:
            forks.end_launch(self)
        self._poller.watch_exit(self._pid, self._reap)

    def _spawn(self, python: str, pipe: int, passed: list[int]) -> int:
        numbers = " ".join(map(str, passed))
        argv = [python, "-I", "-S", "-c", _CLEAN_UP_IN_PYTHON, _NAME, numbers, *import_paths()]
        if not os.access(_SHELL, os.X_OK):
            return self._popen(argv, pipe, passed)
        with nameless_file("script") as script:
            script.write(f"records=/proc/self/fd/{passed[0]}{SCRIPT}".encode())
            wait = _WAIT_IN_SHELL.format(f"/proc/self/fd/{script.fileno()}")
            return self._popen([_SHELL, "-c", wait, _NAME, *argv], pipe, [*passed, script.fileno()])

    def _popen(self, argv: list[str], pipe: int, passed: list[int]) -> int:
        streams = {"stdin": pipe, "stdout": self._null, "stderr": self._null}
        passed = [*passed, *open_in_every_watcher]
        process = popen_class()(argv, **streams, pass_fds=passed, cwd="/", start_new_session=True)
        return int(process.pid)

    def _reap(self) -> bool:
        """Whether it is gone."""
        if self._pid is not None:
            with suppress(ChildProcessError):  # The host has reaped it for us.
                if not native.os.waitpid(self._pid, os.WNOHANG)[0]:
                    return False
            self._poller.unwatch_exit(self._pid)
            self._pid = None
        return True

    def _close_pipe(self) -> None:
        while self._ends:
            native.os.close(self._ends.pop())


def import_paths() -> list[str]:
    """Where a Python that was started with ``-I -S`` finds us and our dependencies."""
    return [_PACKAGE_PARENT, *(p for p in sys.path if isinstance(p, str) and os.path.isabs(p))]


def find_python() -> str | None:
    """One that can import us. In an embedded interpreter, ``sys.executable`` is the host's own."""
    if getattr(sys, "frozen", False) or not os.access(__file__, os.R_OK):
        return None
    installed = f"{sys.base_exec_prefix}/bin/python{sys.version_info[0]}.{sys.version_info[1]}"
    for path in (sys.executable or "", installed):
        if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
            return path
    return None


def _fork(pipe: int, passed: list[int]) -> int:
    """With no Python to start, as in a frozen application, a copy of ours has to do."""
    return native.os.fork() or _watch_in_fork(pipe, passed)


def _watch_in_fork(pipe: int, passed: list[int]) -> NoReturn:
    try:
        gc.disable()  # The host's finalizers must not run here.
        signal.set_wakeup_fd(-1)
        os.setsid()
        os.chdir("/")
        os.dup2(pipe, 0)
        needed = sorted([*passed, *open_in_every_watcher])
        for kept, next_kept in pairwise([0, *needed, os.sysconf("SC_OPEN_MAX")]):
            os.closerange(kept + 1, next_kept)
        cleanup.main(*passed)
    finally:
        os._exit(0)
