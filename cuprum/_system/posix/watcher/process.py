"""Starts the watcher, replaces it if it dies, and ends it when the supervisor retires."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from cuprum._host import forks, native
from cuprum._system.posix.pipes import open_pair
from cuprum._system.posix.poller import Poller
from cuprum._system.posix.records import Records
from cuprum._system.posix.spawn import popen_class
from cuprum._system.posix.watcher import cleanup

_NAME = "cuprum-watcher"
_SHELL = "/bin/sh"
_RESTART_GAP = 100_000_000
# A shell starts in a millisecond, and holds little memory. It becomes Python only if we die.
_WAIT_IN_SHELL = """trap '' HUP INT QUIT TERM; read line; exec "$@" """
_CLEAN_UP_IN_PYTHON = f"""import sys
sys.path += sys.argv[3:]
from {cleanup.__name__} import main
main(int(sys.argv[2]))"""
_PACKAGE_HOME = __file__.rsplit(os.sep, __name__.count(".") + 1)[0]


class Watcher:
    """Our side of it, for the supervisor's thread. Runs go on without one if none can start."""

    def __init__(self, records: Records, poller: Poller, null: int) -> None:
        self._records = records
        self._poller = poller
        self._null = null
        self._owner = os.getpid()
        self._pid: int | None = None
        self._ends: list[int] = []
        self._start_at = 0

    def keep_running(self) -> int | None:
        """How soon to call again, if there is no watcher now."""
        if self._pid is not None or self._records.file is None:
            return None
        if (now := native.time.monotonic_ns()) >= self._start_at:
            self._start_at = now + _RESTART_GAP
            with suppress(Exception):  # No process or descriptor to spare, or an audit hook.
                self._start(self._records.file.fileno())
        return self._start_at - now if self._pid is None else None

    def close(self) -> None:
        """In a forked child, it only closes the pipe, so as not to keep the watcher waiting."""
        ours = os.getpid() == self._owner
        if ours and not self._reap() and self._pid is not None:
            with suppress(OSError):  # We have changed user, and closing the pipe has to do.
                os.kill(self._pid, signal.SIGKILL)
        self._close_pipe()
        if ours:
            forks.wait_briefly(self._reap)

    def _start(self, records: int) -> None:
        forks.begin_launch(self)
        try:
            self._close_pipe()
            theirs, _ = open_pair(os.pipe, self._ends)
            python = _find_python()
            self._pid = self._spawn(python, theirs, records) if python else _fork(theirs, records)
            native.os.close(self._ends.pop(0))
        finally:
            forks.end_launch(self)
        self._poller.watch_exit(self._pid, self._reap)

    def _spawn(self, python: str, pipe: int, records: int) -> int:
        paths = [_PACKAGE_HOME, *(p for p in sys.path if isinstance(p, str) and os.path.isabs(p))]
        argv = [python, "-I", "-S", "-c", _CLEAN_UP_IN_PYTHON, _NAME, str(records), *paths]
        if os.access(_SHELL, os.X_OK):
            argv = [_SHELL, "-c", _WAIT_IN_SHELL, _NAME, *argv]
        streams = {"stdin": pipe, "stdout": self._null, "stderr": self._null}
        process = popen_class()(
            argv, **streams, pass_fds=[records], cwd="/", start_new_session=True
        )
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


def _find_python() -> str | None:
    """One that can import us. In an embedded interpreter, ``sys.executable`` is the host's own."""
    if getattr(sys, "frozen", False) or not os.access(__file__, os.R_OK):
        return None
    installed = f"{sys.base_exec_prefix}/bin/python{sys.version_info[0]}.{sys.version_info[1]}"
    for path in (sys.executable or "", installed):
        if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
            return path
    return None


def _fork(pipe: int, records: int) -> int:
    """With no Python to start, as in a frozen application, a copy of ours has to do."""
    return native.os.fork() or _watch_in_fork(pipe, records)


def _watch_in_fork(pipe: int, records: int) -> NoReturn:
    try:
        gc.disable()  # The host's finalizers must not run here.
        signal.set_wakeup_fd(-1)
        os.setsid()
        os.chdir("/")
        os.dup2(pipe, 0)
        os.closerange(1, records)
        os.closerange(records + 1, os.sysconf("SC_OPEN_MAX"))
        cleanup.main(records)
    finally:
        os._exit(0)
