"""One stage: signals to its group, and its exit."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuprum._engine.system import Callback, Exit
from cuprum._host import native
from cuprum._host.interrupts import ignoring
from cuprum._system import processes
from cuprum._system.posix.group import GroupHandle
from cuprum._system.posix.poller import Poller

_GEVENT_PATIENCE = 0.1

unreaped: set[int] = set()
"""The pids of all runs' stages."""


class PosixChild:
    """A launch makes it, and from then on only the supervisor's thread uses it."""

    def __init__(
        self,
        pid: int,
        leads_group: bool,
        poller: Poller,
        before_signal: Callable[[int], None],
        on_change: "Callable[[PosixChild], None]",
    ) -> None:
        self.pid = pid
        self.leads_group = leads_group
        """False on the user's terminal, where it shares the caller's group."""
        self.spawned_at = processes.host.now()
        """This and ``reaped_at`` are on the clock of the process table."""
        self.reaped_at: float | None = None
        self.lingers = True
        self.terminated = False
        self.is_recorded = True
        """Whether the watcher is told of it. A survivor is reaped after its run is over."""
        self._group: GroupHandle | None = None
        self._poller = poller
        self._before_signal = before_signal
        self._on_change = on_change
        self._gevent_watcher = _gevent_watcher(pid)
        unreaped.add(pid)

    def watch(self, callback: Callback) -> None:
        self._poller.watch_exit(self.pid, callback)

    def reap(self) -> Exit | None:
        status: int | None
        try:
            pid, status = native.os.waitpid(self.pid, os.WNOHANG)
            if not pid:
                return None
        except ChildProcessError:  # The host ignores SIGCHLD, or has reaped it for us.
            status = self._status_from_gevent()
        self.reaped_at = processes.host.now()
        unreaped.discard(self.pid)
        self._poller.unwatch_exit(self.pid)
        if (watcher := self._gevent_watcher) is not None:
            watcher.loop.run_callback_threadsafe(watcher.close)
        self.lingers = not self.leads_group or _group_exists(self.pid)
        if self.lingers and self.leads_group and self.is_recorded:
            self._group = GroupHandle(self.pid)
        self._on_change(self)
        return Exit(None if status is None else os.waitstatus_to_exitcode(status), self.lingers)

    def _status_from_gevent(self) -> int | None:
        """Its hub notes the status just after it reaps, so we may be a moment early."""
        deadline = native.time.monotonic() + _GEVENT_PATIENCE
        while self._gevent_watcher is not None and native.time.monotonic() < deadline:
            if self._gevent_watcher.rpid == self.pid:
                return int(self._gevent_watcher.rstatus)
            native.time.sleep(0.0002)
        return None

    def disown(self) -> None:
        self._group = None

    def release(self) -> None:
        """The group is empty by now, unless the search for its members failed."""
        group, self._group = self._group, None
        if group is not None:
            group.kill()

    def terminate(self, number: int, whole_group: bool) -> None:
        self.terminated = True
        self._on_change(self)  # First, so that the watcher never sends a second signal.
        self._signal_tree(number, whole_group)
        self.send(signal.SIGCONT, True)

    def kill(self) -> None:
        self._signal_tree(signal.SIGKILL, True)

    def _signal_tree(self, number: int, whole_group: bool) -> None:
        with suppress(Exception):  # The search that follows will say that it cannot look.
            self._before_signal(self.pid)
        self.send(number, whole_group)

    def send(self, number: int, whole_group: bool) -> None:
        # EPERM: the child changed user, or (on macOS) its group holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            (os.killpg if whole_group and self.leads_group else os.kill)(self.pid, number)
        self._poller.expect_exit()


def _gevent_watcher(pid: int) -> Any:
    """Once gevent has started a process of its own, its hub reaps every child of the host.

    It keeps the status only for those that it has been asked to watch.
    """
    hub = getattr(sys.modules.get("gevent.hub"), "_get_hub", lambda: None)()
    if hub is not None and hub.loop is not None and hub.loop.default:
        with ignoring(AttributeError, TypeError):
            watcher = hub.loop.child(pid, ref=False)
            watcher.start(bool)
            return watcher
    return None


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
