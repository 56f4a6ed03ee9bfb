"""The processes of one run: each stage with its signals and exit, and the tree that they form."""

import errno
import fcntl
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cuprum._core.membership import walk_tree
from cuprum._core.state import CleanupScope, Policy
from cuprum._core.usage import Rusage
from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import Descriptors, Exit
from cuprum._host import native
from cuprum._host.signals import is_system_error
from cuprum._host.threads import Callback, do_nothing
from cuprum._system import processes
from cuprum._system.posix.pipes import SavedModes
from cuprum._system.posix.poller import Poller
from cuprum._system.posix.records import Records, RunRecord, StageRecord, stage_summary
from cuprum._system.posix.spawn import Spawn, check_executable

# One stage: signals to its group, and its exit.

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


# The processes of one run: spawning its stages, and what is known of their descendants.

# By name, since only macOS has the last three.
_EXEC_ERRORS = ("ENOENT", "ENOEXEC", "EACCES", "E2BIG", "EBADARCH", "EBADEXEC", "EBADMACHO")


class PosixTree:
    """A launch adds the stages. The supervisor and its searches add to ``known``."""

    def __init__(
        self,
        plan: Plan,
        ends: list[int],
        null: int,
        poller: Poller,
        records: Records,
        children_of: Callable[[int], list[int]],
        on_close: Callback,
    ) -> None:
        self.mark = plan.run_id
        self.shared_group = os.getpgrp() if plan.terminal else None
        """The caller's process group, if the stages stay in it."""
        self.spare = plan.spare
        self.began = processes.host.now()
        self.children: list[PosixChild] = []
        self.known: dict[int, float] = {}
        """Descendants seen so far, with their start times. They stay ours whatever they do."""
        self.strangers: frozenset[tuple[int, float]] = frozenset()
        """Young processes that are known not to be ours, with their start times."""
        self.outer: PosixTree | None = None
        """The tree of the shell session that this run is a script of, if any."""
        self.inner: set[PosixTree] = set()
        """The open trees that have this one as their ``outer``."""
        self.adopted: list[PosixChild] = []
        """The stages of inner trees that have closed, whose sessions may still have members."""
        self.outputs: set[tuple[int, int]] = set()
        """The device and inode of each pipe or file that is the run's stdout or stderr."""
        self._plan = plan
        self._records = records
        self._null = null
        self._poller = poller
        self._before_signal = partial(_note_descendants, children_of, self.known)
        self._on_close = on_close
        # A caller of the standard functions expects the work of `stty` to last.
        restores_modes = plan.terminal and not plan.stages[0].standard
        self._modes = SavedModes(ends) if restores_modes else None
        self._spawning: Spawn | None = None

    @property
    def has_one_stage(self) -> bool:
        """This goes by the plan, since ``children`` is incomplete during a launch."""
        return len(self._plan.processes) == 1

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        if not self.children:
            self._record_run()
        self._note_outputs(stage, descriptors)
        self._spawning = spawn = Spawn(stage, program, self.shared_group is None)
        try:
            spawn.start(*(self._null if end is None else end for end in descriptors.values()))
        except OSError as error:
            if not is_system_error(error):
                raise
            self._spawning = None
            if stage.standard:
                raise
            if error.errno == errno.EPERM and stage.popen.keys() - {"umask"}:
                reason = "we may not change its user or groups; that takes root"
                raise CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, error.errno, None) from None
            if errno.errorcode.get(error.errno or 0) not in _EXEC_ERRORS:
                raise
            check_executable(stage, program)
            reason = f"{program!r} cannot be executed: {error.strerror}"
            failure = (
                SpawnFailure.NOT_FOUND
                if error.errno == errno.ENOENT
                else SpawnFailure.NOT_EXECUTABLE
            )
            raise CannotStart(failure, reason, error.errno, program) from None
        self.recover()

    def recover(self) -> bool:
        spawn = self._spawning
        if spawn is None or spawn.exec_failed:
            return False
        if spawn.pid is None:
            # A signal handler often runs just as the fork returns, before ``Popen`` has stored the
            # pid. A search will find that child by its mark.
            return True
        if not self.children or self.children[-1].pid != spawn.pid:
            if not self.children:
                self.began = processes.host.calibrate(spawn.pid, self.began)
            self.add_child(spawn.pid)
        self._spawning = None
        return False

    def add_child(self, pid: int, kind: type[PosixChild] = PosixChild) -> PosixChild:
        record = partial(_record_stage, self._records, self.mark, self._plan.policy)
        leads_group = self.shared_group is None
        child = kind(pid, leads_group, self._null, self._poller, self._before_signal, record)
        # The supervisor rewrites this record once it can see the child. We write it before that,
        # or our older version could overwrite the supervisor's.
        record(child)
        self.children.append(child)
        return child

    def _record_run(self) -> None:
        policy = self._plan.policy
        # The watcher cannot tell which jobs held the output of a run that never got to finish.
        holders = policy.leftovers is CleanupScope.HOLDERS
        leftovers = CleanupScope.GROUPS if holders else policy.leftovers
        stopping = policy.stop_signal, policy.grace, leftovers.value, policy.stages_only
        finding = self.spare, self.shared_group, self._plan.outer_run, len(self._plan.processes)
        self._records.put(self.mark, RunRecord(self.mark, *stopping, *finding))

    def _note_outputs(self, stage: StagePlan, descriptors: Descriptors) -> None:
        for number in (1, 2):
            if stage.descriptors[number].is_run_output and (end := descriptors[number]) is not None:
                status = os.fstat(end)
                if not (status.st_rdev and os.path.samestat(status, os.fstat(self._null))):
                    self.outputs.add((status.st_dev, status.st_ino))

    def is_in_charge(self) -> bool:
        """Whether its own run would still end all its processes, if told to stop."""
        if self._plan.policy.leftovers is CleanupScope.EVERYTHING:
            return True
        return any(child.reaped_at is None or child.terminated for child in self.children)

    def adopt(self, stages: list[PosixChild]) -> None:
        """Only stages whose sessions have members are kept, or we would grow with each script."""
        for child in self.adopted:
            if not child.still_lingers():
                self._records.remove((self.mark, child.pid))
        self.adopted = [child for child in (*self.adopted, *stages) if child.lingers]
        for child in stages if self.children[0].is_recorded else ():
            if child.lingers and child.reaped_at is not None:
                facts = child.spawned_at, child.reaped_at, True, False
                record = StageRecord(self.mark, child.pid, *facts)
                summary = stage_summary(record, self._plan.policy, child.leads_group)
                self._records.put((self.mark, child.pid), record, summary)

    def close(self) -> None:
        if self.outer is not None:
            self.outer.adopt(self.children)
            self.outer.inner.discard(self)
        self._records.remove(self.mark)
        for child in (*self.children, *self.adopted):
            self._records.remove((self.mark, child.pid))
            child.is_recorded = False
        self._on_close()
        if self._modes is not None:
            self._modes.restore()


def _note_descendants(
    children_of: Callable[[int], list[int]], known: dict[int, float], leader: int
) -> bool:
    """Add a stage's descendants to ``known`` before it is signalled. True if it has any.

    The signal may end their parent. An orphan that has dropped its mark and left the stage's
    session could then never be recognised as ours.
    """
    has_descendants = False
    for pid, parent in walk_tree([leader], children_of):
        if parent is not None:
            has_descendants = True
            if entry := processes.host.entry(pid):
                known[pid] = entry.started
    return has_descendants


def _record_stage(records: Records, mark: str, policy: Policy, child: PosixChild) -> None:
    if child.is_recorded:
        facts = child.spawned_at, child.reaped_at, child.lingers, child.terminated
        record = StageRecord(mark, child.pid, *facts)
        records.put((mark, child.pid), record, stage_summary(record, policy, child.leads_group))
