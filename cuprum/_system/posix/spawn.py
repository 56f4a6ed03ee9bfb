"""Starts one process through ``Popen``, and finds it again if an exception loses its pid."""

import fcntl
import os
import subprocess
import termios
from collections.abc import Container
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from cuprum._engine.plan import Route, StagePlan
from cuprum._host import native
from cuprum._host.interrupts import ignoring
from cuprum._system import processes
from cuprum._system.processes.table import LONGEST_NAME, children_by_parent

# How often we look for the exec of an interrupted spawn, and the seconds between two looks.
_EXEC_LOOKS, _EXEC_PAUSE = 50, 0.002


class Spawn:
    """One call of ``Popen``, on the caller's thread. Reaping the process is left to us."""

    def __init__(self, stage: StagePlan, program: str, own_session: bool) -> None:
        self._stage = stage
        self._program = program
        self._own_session = own_session
        self._began = processes.host.now()
        self._returned = False
        # Made in two steps, so that we have the object even if its constructor is interrupted.
        self._process: Any = object.__new__(popen_class())

    def start(self, stdin: int, stdout: int, stderr: int, *passed: int) -> None:
        """The descriptors in ``passed`` keep their numbers in the child."""
        on_pty = self._stage.descriptors[1].route is Route.PTY
        ours = {
            "args": self._stage.argv,
            "executable": self._program,
            "stdin": stdin,
            "stdout": stdout,
            "stderr": stderr,
            "pass_fds": passed,
            "cwd": self._stage.cwd,
            "env": self._stage.env,
            "start_new_session": self._own_session,
            # This costs a full fork in place of vfork, so only a pseudo-terminal pays it.
            "preexec_fn": partial(fcntl.ioctl, 1, termios.TIOCSCTTY, 0) if on_pty else None,
        }
        self._size_pipes(stdin, stdout, stderr)
        self._process.__init__(**{**ours, **self._stage.popen})
        self._returned = True

    def _size_pipes(self, *streams: int) -> None:
        """``Popen`` applies ``pipesize`` only to the pipes that it makes itself."""
        size = self._stage.popen.get("pipesize")
        if isinstance(size, int) and size > 0 and hasattr(fcntl, "F_SETPIPE_SZ"):
            for number, end in enumerate(streams):
                if self._stage.descriptors[number].route in (Route.FROM_PIPE, Route.OUTPUT):
                    fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, size)

    def find_pid(self, mark: str, known: Container[int]) -> int | None:
        """None if no process was left. ``known`` holds the pids of all runs' stages.

        Signals are held back during a spawn, so a handler often runs just as it returns, before
        ``Popen`` has stored the pid. The process is then a new child of this thread.
        """
        if getattr(self._process, "returncode", None) is not None:
            return None  # Its exec failed, and Popen has reaped it.
        if not getattr(self._process, "pid", None):
            self._process.pid = self._find_new_child(mark, known)
        elif not self._returned:
            _wait_for_exec(self._process.pid, mark)
        pid: int | None = self._process.pid
        return pid

    def _find_new_child(self, mark: str, known: Container[int]) -> int | None:
        table, name = processes.host, os.path.basename(self._program)[:LONGEST_NAME]
        pids = table.children(os.getpid(), native.thread.get_native_id())
        if pids is None:
            pids = children_by_parent(table)[os.getpid()]
        for _ in range(_EXEC_LOOKS):
            entries = filter(None, (table.entry(pid) for pid in pids if pid not in known))
            new = [entry for entry in entries if not table.predates(entry, self._began)]
            for entry in reversed(new):
                if entry.zombie:  # It has no environment left to hold a mark.
                    leads = entry.session == entry.pid
                    if leads == self._own_session and entry.name[:LONGEST_NAME] == name:
                        return entry.pid
                elif mark in table.marks(entry.pid):
                    return entry.pid
            if all(entry.zombie for entry in new):
                break
            native.time.sleep(_EXEC_PAUSE)  # It may not have reached exec yet, or may be exiting.
        return None


def _wait_for_exec(pid: int, mark: str) -> None:
    """Until then it has the host's signal handlers, which would take its stop signal."""
    table = processes.host
    with ignoring(OSError):  # A process that we cannot look at still has to be stopped.
        for _ in range(_EXEC_LOOKS):
            entry = table.entry(pid)
            if entry is None or entry.zombie or mark in table.marks(pid):
                return
            native.time.sleep(_EXEC_PAUSE)


def popen_class() -> type:
    return _popen_class(subprocess.Popen, os.close)


@lru_cache(1)
def _popen_class(popen: Any, close: object) -> type:
    """The standard ``Popen``, given what ``subprocess.Popen`` and ``os.close`` are now.

    Those of gevent and eventlet let other greenlets run in the middle of a spawn, and reap for
    themselves.
    """
    if getattr(popen, "__module__", None) != "subprocess" or close is not native.os.close:
        module: Any = native.fresh_copy("subprocess")
        module.os = SimpleNamespace(**(vars(os) | vars(native.os)))
        popen = module.Popen
    # Its finalizer would reap our child. One written in Python would also swallow an exception
    # from a signal handler, so it is replaced by a built-in that does nothing.
    return type("Popen", (popen,), {"__del__": bool})
