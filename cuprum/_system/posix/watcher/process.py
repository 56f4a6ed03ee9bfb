"""Starts the watcher, replaces it if it dies, and ends it when it is no longer needed.

This runs in the user's program. ``Watcher`` is the handle on the process, and ``WatchedSystem`` is
the ``System`` that real runs use on POSIX.
"""

import gc
import os
import signal
import sys
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

from cuprum._core.deadlines import soonest
from cuprum._engine.plan import Plan
from cuprum._host import forks, native
from cuprum._host.files import nameless_file
from cuprum._host.shell_code import load_shell_code
from cuprum._host.threads import Callback, LockWakeup
from cuprum._system.posix.held import HeldEnds
from cuprum._system.posix.pipes import open_pair
from cuprum._system.posix.poller import Poller
from cuprum._system.posix.records import Records
from cuprum._system.posix.spawn import popen_class
from cuprum._system.posix.system import PosixSystem
from cuprum._system.posix.tree import PosixTree
from cuprum._system.posix.watcher import cleanup

_NAME = "cuprum-watcher"
_SHELL = "/bin/sh"
_RESTART_GAP_NS = 100_000_000
# The watcher waits as a shell, which starts in a millisecond and holds little memory. Its ``read``
# returns when our end of the pipe closes, as it does if we die. It then runs ``watcher.sh`` from
# the path {0}, or goes straight to Python ("$@") where there is no /proc. That script is not on the
# command line, so that a search of command lines does not match its words.
_WAIT_IN_SHELL = """trap '' HUP INT QUIT TERM; read line; [ -r {0} ] && . {0}; exec "$@" """
_CLEAN_UP_IN_PYTHON = f"""import sys
sys.path += sys.argv[3:]
from {cleanup.__name__} import main
main(*map(int, sys.argv[2].split()))"""
_PACKAGE_PARENT = __file__.rsplit(os.sep, __name__.count(".") + 1)[0]
"""The directory from which the ``cuprum`` package was imported."""

open_in_every_watcher: list[int] = []
"""Descriptors that each watcher inherits. If this process dies, they stay open until the watcher
has stopped the processes of its runs."""


class Watcher:
    """The supervisor's handle on the watcher. If no watcher can start, runs go on without one."""

    def __init__(self, records: Records, held: HeldEnds, poller: Poller, null: int) -> None:
        self._records = records
        self._held = held
        self._poller = poller
        self._null = null
        self._pid: int | None = None
        self._pipe_ends: list[int] = []
        """The ends that we hold of the pipe on which the watcher waits."""
        self._start_at = 0
        """The earliest time for another start, which keeps us from retrying without pause."""

    def keep_running(self) -> int | None:
        """Start a watcher if there is none. If that fails, return how soon to try again."""
        if self._pid is not None or self._records.file is None:
            return None
        if (now := native.time.monotonic_ns()) >= self._start_at:
            self._start_at = now + _RESTART_GAP_NS
            with suppress(Exception):  # No process or descriptor to spare, or an audit hook.
                self._start(self._records.file.fileno())
        return self._start_at - now if self._pid is None else None

    def stop(self) -> None:
        """End the watcher and reap it. A later ``keep_running`` starts another."""
        # The watcher is killed before its pipe is closed, or it would take that for our death.
        if not self._reap() and self._pid is not None:
            with suppress(OSError):  # If we have changed user, closing the pipe has to end it.
                os.kill(self._pid, signal.SIGKILL)
        self._close_pipe()
        forks.wait_briefly(self._reap)
        self._start_at = 0

    def forget(self) -> None:
        """Call this in a forked child, so that ``stop`` closes our copy of the pipe, and leaves the
        parent's watcher running."""
        self._pid = None

    def _start(self, records: int) -> None:
        # A fork in another thread waits until the new pipe is in ``_pipe_ends``, where the forked
        # child can find and close it. A copy that stayed open would hide our death from the
        # watcher.
        forks.begin_launch(self)
        try:
            self._close_pipe()
            theirs, _ = open_pair(os.pipe, self._pipe_ends)
            held = self._held.descriptor
            passed = [records] if held is None else [records, held]
            python = find_python()
            self._pid = self._spawn(python, theirs, passed) if python else _fork(theirs, passed)
            native.os.close(self._pipe_ends.pop(0))
        finally:
            forks.end_launch(self)
        self._poller.watch_exit(self._pid, self._reap)

    def _spawn(self, python: str, pipe: int, passed: list[int]) -> int:
        """Start the watcher as a shell, or as Python if there is no shell, and return its pid."""
        numbers = " ".join(map(str, passed))
        argv = [python, "-I", "-S", "-c", _CLEAN_UP_IN_PYTHON, _NAME, numbers, *import_paths()]
        if not os.access(_SHELL, os.X_OK):
            return self._popen(argv, pipe, passed)
        with nameless_file("script") as script:
            # The shell gets a copy, which it can still read after cuprum is removed from disk.
            script.write(b"records=/proc/self/fd/%d\n%b" % (passed[0], _SCRIPT))
            wait = _WAIT_IN_SHELL.format(f"/proc/self/fd/{script.fileno()}")
            return self._popen([_SHELL, "-c", wait, _NAME, *argv], pipe, [*passed, script.fileno()])

    def _popen(self, argv: list[str], pipe: int, passed: list[int]) -> int:
        streams = {"stdin": pipe, "stdout": self._null, "stderr": self._null}
        passed = [*passed, *open_in_every_watcher]
        process = popen_class()(argv, **streams, pass_fds=passed, cwd="/", start_new_session=True)
        return int(process.pid)

    def _reap(self) -> bool:
        """Reap the watcher if it has exited. Return True if there is no watcher now."""
        if self._pid is not None:
            with suppress(ChildProcessError):  # Other code in this program has reaped it.
                if not native.os.waitpid(self._pid, os.WNOHANG)[0]:
                    return False
            self._poller.unwatch_exit(self._pid)
            self._pid = None
        return True

    def _close_pipe(self) -> None:
        while self._pipe_ends:
            native.os.close(self._pipe_ends.pop())


def import_paths() -> list[str]:
    """Where a Python that was started with ``-I -S`` finds us and our dependencies."""
    return [_PACKAGE_PARENT, *(p for p in sys.path if isinstance(p, str) and os.path.isabs(p))]


def find_python() -> str | None:
    """The path of a Python that can import cuprum, or None if there is none.

    There is none if we are frozen into an application, imported from a zip file, or no longer on
    disk. Where Python is embedded, ``sys.executable`` is the embedding program, so we check
    its name.
    """
    if getattr(sys, "frozen", False) or not os.access(__file__, os.R_OK):
        return None
    installed = f"{sys.base_exec_prefix}/bin/python{sys.version_info[0]}.{sys.version_info[1]}"
    for path in (sys.executable or "", installed):
        if os.path.basename(path).startswith("python") and os.access(path, os.X_OK):
            return path
    return None


# Only a watcher that has a Python to start uses the script. So we do not ask a frozen application
# for the file, which its bundler may have left out.
_SCRIPT = load_shell_code(__file__, "watcher.sh") if find_python() else b""


def _fork(pipe: int, passed: list[int]) -> int:
    """Make the watcher by forking this process, for when there is no Python to start."""
    return native.os.fork() or _watch_in_fork(pipe, passed)


def _watch_in_fork(pipe: int, passed: list[int]) -> NoReturn:
    """Turn this forked child into the watcher, keeping only the descriptors that it needs."""
    try:
        gc.disable()  # The program's finalizers must not run in this copy of it.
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


class WatchedSystem(PosixSystem):
    """The POSIX system with a watcher, which starts before the first child does.

    A supervisor's thread makes and closes this object. The watcher itself uses the plain
    ``PosixSystem``.

    The watcher usually stays for as long as the supervisor, which ``atexit`` retires. But a worker
    of ``multiprocessing`` ends by ``os._exit``, or by its pool's SIGTERM the moment that its task
    is done. An idle watcher would be orphaned, and stay as a zombie under a pid 1 that reaps
    nothing. So in a worker, the watcher exists only while there is a run or a temporary file.
    """

    def __init__(self) -> None:
        super().__init__()
        self._watcher = Watcher(self._records, self._held, self._poller, self._null.fileno())
        self._waiting: set[LockWakeup] = set()
        """The callers that wait for the watcher to be started or stopped."""
        self._review_watcher()

    def poll(self, timeout: int | None) -> list[Callback]:
        return super().poll(soonest(timeout, self._review_watcher()))

    def new_tree(self, plan: Plan, ends: list[int]) -> PosixTree:
        tree = super().new_tree(plan, ends)
        self._wait_for_review()
        return tree

    def set_temporary(self, path: str, exists: bool) -> None:
        is_change = exists != (path in self._temporaries)
        super().set_temporary(path, exists)
        if is_change:
            self._wait_for_review()

    def close(self) -> None:
        try:
            self._watcher.stop()
        finally:
            super().close()

    def forget(self, ends: list[int]) -> None:
        self._watcher.forget()
        super().forget(ends)

    def _forget_tree(self, run_id: str, ends: list[int]) -> None:
        super()._forget_tree(run_id, ends)
        if is_worker():
            # This cannot wait for the next poll, since the caller is about to hear that its run is
            # over, and the worker may then exit.
            self._review_watcher()

    def _review_watcher(self) -> int | None:
        """Start or stop the watcher as needed. Only the supervisor's thread calls this.

        If a start has failed, return the nanoseconds until the next try.
        """
        # This races with callers, each of which adds its tree and then joins ``_waiting``. We copy
        # the waiters before we look at the trees. In the other order, a caller that came in
        # between would be released unseen, and would go on to spawn with no watcher.
        waiting, retry_in = self._waiting.copy(), None
        if self._trees or self._temporaries or not is_worker():
            retry_in = self._watcher.keep_running()
        else:
            self._watcher.stop()
        for caller in waiting:
            self._waiting.remove(caller)
            caller.notify()
        return retry_in

    def _wait_for_review(self) -> None:
        """In a worker, wait briefly until the supervisor has started or stopped the watcher."""
        if is_worker():
            reviewed = LockWakeup()
            self._waiting.add(reviewed)
            self.wake()
            forks.wait_briefly(lambda: reviewed.wait(None))


def is_worker() -> bool:
    """True if ``multiprocessing`` started this process.

    A worker has imported that module already, so we need not pay for importing it.
    """
    parent_process = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    return parent_process is not None and parent_process() is not None
