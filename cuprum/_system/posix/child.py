"""One stage: signals to its group, and its exit."""

import fcntl
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuprum._core.usage import Rusage
from cuprum._engine.system import Exit
from cuprum._host import native
from cuprum._host.callbacks import Callback, do_nothing
from cuprum._system import processes
from cuprum._system.posix.poller import Poller

_LONGEST_WAIT_FOR_GEVENT = 0.1
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024
_PEAK_ERROR = 4 << 20  # Linux counts resident pages on each core, and adds them up lazily.

_host_peak = 0
"""The most that the host has had resident, as of the latest time that we asked."""

unreaped: set[int] = set()
"""The pids of all runs' stages, which the reaping of adopted orphans must leave alone."""


class PosixChild:
    """A launch makes it, and from then on only the supervisor's thread uses it."""

    def __init__(
        self,
        pid: int,
        leads_group: bool,
        null: int,
        poller: Poller,
        before_signal: Callable[[int], bool],
        on_change: "Callable[[PosixChild], None]",
    ) -> None:
        self.pid = pid
        self.leads_group = leads_group
        """False on the user's terminal, where it shares the caller's group."""
        self.spawned_at = processes.host.now()
        """This and ``reaped_at`` are on the clock of the process table."""
        self.reaped_at: float | None = None
        self.lingers = True
        """Whether its group or its session may have had other members when it was reaped."""
        self.terminated = False
        self.is_recorded = True
        """Whether the watcher is told of it. A survivor is reaped after its run is over."""
        self._is_released = False
        self._group: GroupHandle | None = None
        self._had_children = False
        """Whether it had children when we signalled it. It may have died without waiting for
        them, and its ``rusage`` then leaves them out."""
        self._null = null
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
            pid, status, usage = native.os.wait4(self.pid, os.WNOHANG)
            if not pid:
                return None
        except ChildProcessError:  # The host ignores SIGCHLD, or has reaped it for us.
            status, usage = self._status_from_gevent(), None
        self.reaped_at = processes.host.now()
        unreaped.discard(self.pid)
        self._poller.unwatch_exit(self.pid)
        if (watcher := self._gevent_watcher) is not None:
            watcher.loop.run_callback_threadsafe(watcher.close)
        has_group = not self.leads_group or _group_exists(self.pid)
        self.lingers = has_group or _session_exists(self.pid, self._null)
        if has_group and self.leads_group and not self._is_released:
            self._group = GroupHandle(self.pid)
        self._on_change(self)
        returncode = None if status is None else os.waitstatus_to_exitcode(status)
        return Exit(returncode, self.lingers, None if usage is None else self._rusage(usage))

    def still_lingers(self) -> bool:
        if self.lingers and self.leads_group and self.reaped_at is not None:
            self.lingers = _group_exists(self.pid) or _session_exists(self.pid, self._null)
        return self.lingers

    def _rusage(self, usage: resource.struct_rusage) -> Rusage:
        cpu, peak = round((usage.ru_utime + usage.ru_stime) * 1e9), usage.ru_maxrss * _PEAK_UNIT
        left_others = self._had_children or (self.leads_group and self.lingers)
        faults = usage.ru_minflt + usage.ru_majflt
        return Rusage(cpu, peak, _may_be_host_peak(peak), faults, left_others, peak_has_files=True)

    def _status_from_gevent(self) -> int | None:
        """gevent's hub, on another thread, reaps the child and then notes its status. We may have
        come between the two, so we wait a moment."""
        deadline = native.time.monotonic() + _LONGEST_WAIT_FOR_GEVENT
        while self._gevent_watcher is not None and native.time.monotonic() < deadline:
            if self._gevent_watcher.rpid == self.pid:
                return int(self._gevent_watcher.rstatus)
            native.time.sleep(0.0002)
        return None

    def disown(self) -> None:
        self._group = None

    def release(self) -> None:
        """The group is empty by now, unless the search for its members failed."""
        group, self._group, self._is_released = self._group, None, True
        if group is not None:
            group.kill()

    def terminate(self, number: int, whole_group: bool) -> None:
        self.terminated = True
        # This is recorded first. If we die in between, the watcher must not signal a second time.
        self._on_change(self)
        self._signal_tree(number, whole_group)
        self.send(signal.SIGCONT, True)

    def kill(self) -> None:
        self._signal_tree(signal.SIGKILL, True)

    def _signal_tree(self, number: int, whole_group: bool) -> None:
        with suppress(Exception):  # The search that follows will say that it cannot look.
            self._had_children |= self._before_signal(self.pid)
        self.send(number, whole_group)

    def send(self, number: int, whole_group: bool) -> None:
        # EPERM: the child changed user, or (on macOS) its group holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            try:
                (os.killpg if whole_group and self.leads_group else os.kill)(self.pid, number)
            except ProcessLookupError:  # After an interrupted spawn, it may have no group yet.
                os.kill(self.pid, number)
        self._poller.expect_exit()


class GroupHandle:
    """Kills a process group whose leader has been reaped, without searching for its members.

    The group's number could pass to a stranger at any time, so ``killpg`` is not safe. But Linux
    can be told to signal a group when a pipe becomes readable, and it then remembers the group
    itself and not its number. Other systems cannot, and there this does nothing. Only the
    supervisor's thread uses it.
    """

    def __init__(self, group: int) -> None:
        self._ends: list[native.OwnedFile] = []
        with suppress(AttributeError, OSError):
            settings = {fcntl.F_SETSIG: signal.SIGKILL, fcntl.F_SETOWN: -group}
            ends = [*map(native.owned, native.os.pipe(), "rw")]
            for setting, value in settings.items():
                fcntl.fcntl(ends[0], setting, value)
            self._ends = ends

    def kill(self) -> None:
        if self._ends:
            fcntl.fcntl(self._ends[0], fcntl.F_SETFL, os.O_ASYNC)
            self._ends[1].write(b"!")


def _may_be_host_peak(peak: int) -> bool:
    """Until its ``exec``, a child has the host's memory, and that counts towards its peak."""
    global _host_peak
    if peak > _host_peak + _PEAK_ERROR:
        # This figure has the same flaw, and may be that of the host's own parent.
        _host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _PEAK_UNIT
        with suppress(OSError):
            _host_peak = processes.host.peak(os.getpid()) or _host_peak
    return peak <= _host_peak + _PEAK_ERROR


def _gevent_watcher(pid: int) -> Any:
    """Once gevent has started a process of its own, its hub reaps every child of the host.

    It keeps the status only for those that it has been asked to watch.
    """
    hub = getattr(sys.modules.get("gevent.hub"), "_get_hub", lambda: None)()
    if hub is not None and hub.loop is not None and hub.loop.default:
        with suppress(AttributeError, TypeError):
            watcher = hub.loop.child(pid, ref=False)
            watcher.start(do_nothing)
            return watcher
    return None


def _session_exists(pid: int, null: int) -> bool:
    """No call asks whether a session has members, but Linux keeps its id for as long as it has.

    It refuses any other id as the owner of a file. Owning the null device has no effect. macOS and
    the BSDs refuse the id of every reaped process, so there we ask each process for its session.
    """
    if not processes.host.keeps_session_ids:
        with suppress(Exception):  # Otherwise the search that follows says that it cannot look.
            return any(_session_of(each) == pid for each in processes.host.pids())
        return True
    try:
        fcntl.fcntl(null, fcntl.F_SETOWN, pid)
    except OSError:
        return False
    return True


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
