"""The processes of one run: ``PosixChild`` is one stage, and ``PosixTree`` holds them all.

Each stage leads a session and a process group of its own, unless the run shares the user's
terminal. A stage *lingers* if its group or its session may still have members after the stage has
been reaped. Finding those members is left to ``search.py``.

Every change to a stage is also written to its record (see ``records.py``), so that the watcher can
take over if this program dies.
"""

import errno
import fcntl
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple

from cuprum._core.membership import walk_tree
from cuprum._core.state import CleanupScope, Policy
from cuprum._core.usage import Rusage
from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import Descriptors, Exit
from cuprum._host import native
from cuprum._host.signals import is_system_error, suppress_system_errors
from cuprum._host.threads import Callback, do_nothing
from cuprum._system import processes
from cuprum._system.posix.pipes import SavedModes
from cuprum._system.posix.poller import Poller
from cuprum._system.posix.records import Records, RunRecord, StageRecord, encoded, stage_summary
from cuprum._system.posix.spawn import Spawn, check_executable

_LONGEST_WAIT_FOR_GEVENT = 0.1
_PEAK_UNIT = 1 if sys.platform == "darwin" else 1024
_PEAK_ERROR = 4 << 20  # Linux counts resident pages on each core, and adds them up lazily.

_pid_of = itemgetter(0)

_own_peak = 0
"""The most memory that this program has had resident, as of the latest time that we asked."""

unreaped: set[int] = set()
"""The pids of the stages of all runs, until they are reaped. A search uses this to tell that a
process is some run's stage, and so neither another run's descendant nor an orphan."""


class Context(NamedTuple):
    """What a supervisor's ``PosixSystem`` lends to all of its trees, for as long as it is open."""

    null: int
    """A descriptor for the null device."""
    last_pid: int
    """A descriptor from which to read the last pid that the system has handed out. If the system
    does not tell that, this is the null device too."""
    poller: Poller
    records: Records
    children_of: Callable[[int], list[int]]


class PosixChild:
    """One stage. A launch makes this object, and from then on only the run's owner changes it.

    Signalling a stage must not race with reaping it. Until the stage is reaped, even as a zombie,
    the system cannot give its pid or its group's id to another process, so ``kill`` and ``killpg``
    are safe. The run's owner does both jobs, and asks for no signal once ``reap`` has returned
    an exit. If another thread reaped, a signal could hit an unrelated process. After the
    reaping, the group is signalled as a whole only through a ``GroupHandle``.

    This protection is lost if the user's program reaps our children itself, or ignores SIGCHLD. The
    pid is then free from the stage's exit until ``reap`` notices.
    """

    def __init__(
        self,
        pid: int,
        leads_group: bool,
        context: Context,
        known: dict[int, float],
        on_change: "Callable[[PosixChild], None]",
    ) -> None:
        """``known`` is the tree's, and gets the stage's descendants before each signal.
        ``on_change`` rewrites the stage's record."""
        self.pid = pid
        self.leads_group = leads_group
        """Whether the stage has its own session and group. On the user's terminal it stays in
        ours."""
        self.spawned_at = processes.machine.now()
        """This and ``reaped_at`` are on the clock of the process table."""
        self.reaped_at: float | None = None
        self.lingers = True
        """Whether its group or its session may have had other members when it was reaped."""
        self.terminated = False
        """Whether the stage has been sent its stop signal."""
        self.is_recorded = True
        """Whether changes are still written to the stage's record. This is cleared when the run is
        over. A stage that survived SIGKILL is reaped later, and must not write its record anew."""
        self._waited: list[tuple[int, int, resource.struct_rusage]] = []
        """What ``wait4`` returned. A caller that reaps the stage may still hand the run over."""
        self._is_watched = self._is_released = False
        self._group: GroupHandle | None = None
        self._had_children = False
        """Whether it had children when we signalled it. It may have died without waiting for
        them, and its ``rusage`` then leaves them out."""
        self._context = context
        self._known = known
        self._on_change = on_change
        self._gevent_watcher = _gevent_watcher(pid)
        unreaped.add(pid)

    def watch(self, callback: Callback) -> None:
        if self._waited or self.reaped_at is not None:  # The pid may be someone else's by now.
            callback()
        else:
            self._is_watched = True
            self._context.poller.watch_exit(self.pid, callback)

    def reap(self) -> Exit | None:
        status: int | None
        try:
            if not self._waited:
                # This stores the status without running any bytecode in between, so an exception
                # from a signal handler cannot lose it.
                self._waited += filter(_pid_of, starmap(native.os.wait4, [(self.pid, os.WNOHANG)]))
            if not self._waited:
                return None
            _, status, usage = self._waited[0]
        # The user's program ignores SIGCHLD, or something in it has reaped the child before us.
        except ChildProcessError:
            status, usage = self._status_from_gevent(), None
        self.reaped_at = self.reaped_at or processes.machine.now()
        unreaped.discard(self.pid)
        if self._is_watched:
            self._context.poller.unwatch_exit(self.pid)
        if (watcher := self._gevent_watcher) is not None:
            watcher.loop.run_callback_threadsafe(watcher.close)
        # A stage in our own group always counts as lingering, since that group is never empty.
        self.still_lingers()
        if self.lingers and self.leads_group and not self._is_released and _group_exists(self.pid):
            self._group = GroupHandle(self.pid)
        # A run that ends early and leaves nothing is about to remove its records altogether.
        if self._is_watched or self.lingers:
            self._on_change(self)
        returncode = None if status is None else os.waitstatus_to_exitcode(status)
        return Exit(returncode, self.lingers, None if usage is None else self._rusage(usage))

    def still_lingers(self) -> bool:
        """Update ``lingers`` by asking the system again, and return it."""
        if self.lingers and self.leads_group and self.reaped_at is not None:
            self.lingers = _session_exists(self.pid, self._context)
        return self.lingers

    def _rusage(self, usage: resource.struct_rusage) -> Rusage:
        cpu, peak = round((usage.ru_utime + usage.ru_stime) * 1e9), usage.ru_maxrss * _PEAK_UNIT
        left_others = self._had_children or (self.leads_group and self.lingers)
        faults = usage.ru_minflt + usage.ru_majflt
        return Rusage(cpu, peak, _may_be_own_peak(peak), faults, left_others, peak_has_files=True)

    def _status_from_gevent(self) -> int | None:
        """Return the wait status that gevent has kept for the child, or None if there is none.

        gevent's hub, on another thread, reaps the child and then notes its status. We may have come
        between those two steps, so we wait a moment.
        """
        deadline = native.time.monotonic() + _LONGEST_WAIT_FOR_GEVENT
        while self._gevent_watcher is not None and native.time.monotonic() < deadline:
            if self._gevent_watcher.rpid == self.pid:
                return int(self._gevent_watcher.rstatus)
            native.time.sleep(0.0002)
        return None

    def disown(self) -> None:
        """Give up the handle on the group, so that ``release`` leaves its members running."""
        self._group = None

    def release(self) -> None:
        """Kill what is left of the group, as a last resort when the run ends.

        The group is empty by now, unless the search for its members failed.
        """
        group, self._group, self._is_released = self._group, None, True
        if group is not None:
            group.kill()

    def terminate(self, number: int, whole_group: bool) -> None:
        self.terminated = True
        # This is recorded first. If we die in between, the watcher must not signal a second time.
        self._on_change(self)
        self._signal_tree(number, whole_group)
        # A suspended process cannot act on the signal until it is continued.
        self.send(signal.SIGCONT, True)

    def kill(self) -> None:
        self._signal_tree(signal.SIGKILL, True)

    def _signal_tree(self, number: int, whole_group: bool) -> None:
        """Send a signal that may end the stage, after adding its descendants to ``known``.

        The signal may end their parent. An orphan that has dropped its mark and left the stage's
        session could then never be recognised as ours.
        """
        # The signal goes out even if the process table cannot be read. The search that follows will
        # meet the same error, and report it.
        with suppress(Exception):
            for pid, parent in walk_tree([self.pid], self._context.children_of):
                if parent is not None:
                    self._had_children = True
                    if entry := processes.machine.entry(pid):
                        self._known[pid] = entry.started
        self.send(number, whole_group)

    def send(self, number: int, whole_group: bool) -> None:
        # EPERM: the child changed user, or (on macOS) its group holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            try:
                (os.killpg if whole_group and self.leads_group else os.kill)(self.pid, number)
            except ProcessLookupError:  # After an interrupted spawn, it may have no group yet.
                os.kill(self.pid, number)
        self._context.poller.expect_exit()


class GroupHandle:
    """Kills a process group whose leader has been reaped, without searching for its members.

    Once the group is empty its id can pass to an unrelated process, so ``killpg`` is not safe. But
    Linux can be told to signal a group when a pipe becomes readable, and it then remembers the
    group itself and not its id. So we set up such a pipe, with SIGKILL as the signal, and ``kill``
    writes to it. On other systems this class does nothing. Only the supervisor's thread uses it.
    """

    def __init__(self, group: int) -> None:
        self._ends: list[native.OwnedFile] = []
        with suppress_system_errors(AttributeError):
            settings = {fcntl.F_SETSIG: signal.SIGKILL, fcntl.F_SETOWN: -group}
            ends = [*map(native.owned, native.os.pipe(), "rw")]
            for setting, value in settings.items():
                fcntl.fcntl(ends[0], setting, value)
            self._ends = ends

    def kill(self) -> None:
        if self._ends:
            # The signal is switched on only now. Otherwise merely closing the pipe could send it.
            fcntl.fcntl(self._ends[0], fcntl.F_SETFL, os.O_ASYNC)
            self._ends[1].write(b"!")


def _may_be_own_peak(peak: int) -> bool:
    """True if a child's peak memory may really be this program's.

    Until its ``exec``, a child has our memory, and that counts towards its peak. Our own peak only
    grows, so we read it again only when the child's is above the figure that we have.
    """
    global _own_peak
    if peak > _own_peak + _PEAK_ERROR:
        # This figure has the same flaw, and may be that of our own parent. So we prefer the process
        # table's, which counts from our ``exec``.
        _own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _PEAK_UNIT
        with suppress_system_errors():
            _own_peak = processes.machine.peak(os.getpid()) or _own_peak
    return peak <= _own_peak + _PEAK_ERROR


def _gevent_watcher(pid: int) -> Any:
    """Ask gevent to keep the child's exit status, if this thread's hub might reap the child.

    Once gevent has started a process of its own, its hub reaps every child of this program, and
    keeps the status only for those that it has been asked to watch. "Watcher" is gevent's word for
    such a request, and has nothing to do with our watcher process.
    """
    hub = getattr(sys.modules.get("gevent.hub"), "_get_hub", lambda: None)()
    if hub is not None and hub.loop is not None and hub.loop.default:
        with suppress(AttributeError, TypeError):
            watcher = hub.loop.child(pid, ref=False)
            watcher.start(do_nothing)
            return watcher
    return None


def _session_exists(pid: int, context: Context) -> bool:
    """True if the session that a reaped stage led may still have members.

    No system call asks that, but Linux keeps a session's id in use for as long as it has members,
    and ``F_SETOWN`` refuses an id that is not in use. So we try to make the id the owner of the
    null device, which has no other effect. macOS and the BSDs refuse the id of every reaped
    process, so there we ask each process for its session.
    """
    if not processes.machine.keeps_session_ids:
        # If we cannot list the processes we say yes, and the search that follows reports the error.
        with suppress(Exception):
            is_seen = any(_session_of(each) == pid for each in processes.machine.pids())
            return is_seen or _group_exists(pid)
        return True
    try:
        # If the stage was the last process to start, it cannot have started any. We check that
        # first, since it takes less time than the exception with which ``F_SETOWN`` refuses.
        if os.pread(context.last_pid, 16, 0) == b"%d\n" % pid:
            return False
        fcntl.fcntl(context.null, fcntl.F_SETOWN, pid)
    except OSError as error:
        if not is_system_error(error):
            raise
        return error.errno != errno.ESRCH  # Any other refusal, as by a sandbox, tells us nothing.
    return True


def _session_of(pid: int) -> int | None:
    with suppress_system_errors():
        return os.getsid(pid)
    return None


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except (ProcessLookupError, PermissionError) as error:
        return isinstance(error, PermissionError)
    return True


# The errors of a spawn that are the program's fault. They are listed by name, since only macOS has
# the last three.
_EXEC_ERRORS = ("ENOENT", "ENOEXEC", "EACCES", "E2BIG", "EBADARCH", "EBADEXEC", "EBADMACHO")


class PosixTree:
    """The stages of one run, and what is known of their descendants.

    Several threads share a tree without a lock. The launch appends to ``children``, the supervisor
    adds to ``known`` before it signals, and searches update ``known`` and ``strangers`` from
    threads of their own. Each change is a single operation on a built-in container, or a single
    assignment. A search copies a set or a dict before it loops over it, since the loop would raise
    if another thread changed the size.

    A shell session has one idle run that lasts as long as it does, the *outer* tree. Each script is
    a run with an *inner* tree, whose background jobs pass to the outer tree when the script ends.
    """

    def __init__(self, plan: Plan, ends: list[int], context: Context, on_close: Callback) -> None:
        self.mark = plan.run_id
        self.shared_group = os.getpgrp() if plan.terminal else None
        """The caller's process group, if the stages stay in it."""
        self.spare = plan.spare
        """The names of daemons that a clean-up leaves running."""
        self.began = processes.machine.now()
        """When the run began, on the process table's clock. An older process cannot be ours."""
        self.children: list[PosixChild] = []
        self.known: dict[int, float] = {}
        """The start time of each descendant seen so far, by pid. These stay ours even if they later
        leave the session or clear their environment."""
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
        self._context = context
        self._records = context.records
        self._on_close = on_close
        # A caller of the standard functions expects the work of `stty` to last.
        restores_modes = plan.terminal and not plan.stages[0].is_subprocess_call
        self._modes = SavedModes(ends) if restores_modes else None
        self._spawning: Spawn | None = None
        """The spawn that is under way, or that an exception interrupted. See ``recover``."""

    @property
    def has_one_stage(self) -> bool:
        """True if the run has a single process stage.

        This goes by the plan, since ``children`` is incomplete during a launch.
        """
        return len(self._plan.policy.processes) == 1

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        """Spawn a stage and add it to ``children``.

        The run is recorded before its first spawn. So if we die before the stage has a record of
        its own, the watcher still finds the child by the run's mark.
        """
        if not self.children:
            fields = self._plan.policy, self.spare, self.shared_group, self._plan.outer_run
            self._records.put(self.mark, _run_record(*fields), f"run {self.mark}")
        null = self._context.null
        self._spawning = spawn = Spawn(stage, program, self.shared_group is None)
        try:
            spawn.start(*[null if end is None else end for end in descriptors.values()])
        except OSError as error:
            if not is_system_error(error):
                raise
            self._spawning = None
            # A caller of ``cuprum.subprocess`` gets the error just as ``Popen`` raised it.
            if stage.is_subprocess_call:
                raise
            if error.errno == errno.EPERM and stage.popen.keys() - {"umask"}:
                reason = "we may not change its user or groups; that takes root"
                raise CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, error.errno, None) from None
            if errno.errorcode.get(error.errno or 0) not in _EXEC_ERRORS:
                raise
            check_executable(stage, program)
            reason = f"{program!r} cannot be executed: {error.strerror}"
            is_missing = error.errno == errno.ENOENT
            failure = SpawnFailure.NOT_FOUND if is_missing else SpawnFailure.NOT_EXECUTABLE
            raise CannotStart(failure, reason, error.errno, program) from None
        self._note_outputs(stage, descriptors)  # Here it overlaps with the child's own start-up.
        self.recover()

    def recover(self) -> bool:
        """Add the child of the latest spawn to ``children``, unless it is there already.

        Every spawn ends with this, and the launch calls it again at its own end, in case an
        exception from a signal handler cut ``spawn`` short. Return True if a child may have started
        whose pid we never learnt.
        """
        spawn = self._spawning
        if spawn is None or spawn.exec_failed:
            return False
        if spawn.pid is None:
            # A signal handler often runs just as the fork returns, before ``Popen`` has stored the
            # pid. A search will find that child by its mark.
            return True
        if not self.children or self.children[-1].pid != spawn.pid:
            if not self.children:
                self.began = processes.machine.calibrate(spawn.pid, self.began)
            self.add_child(spawn.pid)
        self._spawning = None
        return False

    def add_child(self, pid: int, kind: type[PosixChild] = PosixChild) -> PosixChild:
        """Add a stage. The watcher passes its own ``kind``, since the stages are not its
        children."""
        record = partial(_record_stage, self._records, self.mark, self._plan.policy)
        child = kind(pid, self.shared_group is None, self._context, self.known, record)
        # Once the child is in ``children``, the supervisor can see it and may rewrite its record.
        # So we write the record first, or our older version could overwrite the supervisor's.
        record(child)
        self.children.append(child)
        return child

    def _note_outputs(self, stage: StagePlan, descriptors: Descriptors) -> None:
        """Add a stage's stdout and stderr to ``outputs``, unless they lead to the null device."""
        for number in (1, 2):
            if stage.descriptors[number].is_run_output and (end := descriptors[number]) is not None:
                status = os.fstat(end)
                if not (status.st_rdev and os.path.samestat(status, os.fstat(self._context.null))):
                    self.outputs.add((status.st_dev, status.st_ino))

    def stops_its_own_processes(self) -> bool:
        """True if this tree's own run would still end all its processes, if told to stop.

        While that is so the outer tree leaves them alone, or they would be signalled twice.
        """
        if self._plan.policy.leftovers is CleanupScope.EVERYTHING:
            return True
        return any(child.reaped_at is None or child.terminated for child in self.children)

    def adopt(self, stages: list[PosixChild]) -> None:
        """Take over the stages of an inner tree that is closing, so as to find their jobs later.

        We keep only the stages that linger, or the list would grow with every script.
        """
        for child in self.adopted:
            if not child.still_lingers():
                self._records.remove((self.mark, child.pid))
        self.adopted = [child for child in (*self.adopted, *stages) if child.lingers]
        # They are recorded under our own mark, unless this tree has closed and removed its records.
        for child in stages if self.children[0].is_recorded else ():
            if child.lingers and child.reaped_at is not None:
                _put_stage(self._records, self.mark, self._plan.policy, child, told=False)

    def close(self) -> None:
        """Remove the run's records, and restore the terminal's modes, now that the run is over."""
        # The outer tree records our stages before we remove our own records, so that the watcher
        # finds their jobs no matter when we die.
        if self.outer is not None:
            self.outer.adopt(self.children)
            self.outer.inner.discard(self)
        self._records.remove(self.mark)
        for child in (*self.children, *self.adopted):
            self._records.free_slot((self.mark, child.pid))
            child.is_recorded = False
        self._on_close()
        if self._modes is not None:
            self._modes.restore()


@lru_cache(64)
def _run_record(policy: Policy, *finding: Any) -> bytes:
    """Encode a ``RunRecord``. ``finding`` has its fields from ``spare`` to ``outer_run``."""
    # The watcher cannot tell which background jobs hold the run's output, so it stops them all.
    holders = policy.leftovers is CleanupScope.HOLDERS
    leftovers = CleanupScope.GROUPS if holders else policy.leftovers
    stopping = policy.stop_signal, policy.grace, leftovers.value, policy.stages_only
    return encoded(RunRecord._make(("", *stopping, *finding, len(policy.processes))))


def _record_stage(records: Records, mark: str, policy: Policy, child: PosixChild) -> None:
    if child.is_recorded:
        _put_stage(records, mark, policy, child, child.terminated)


def _put_stage(records: Records, mark: str, policy: Policy, child: PosixChild, told: bool) -> None:
    """Write a stage's record. ``told`` says whether it has been told to stop."""
    record = StageRecord(mark, child.pid, child.spawned_at, child.reaped_at, child.lingers, told)
    summary = stage_summary(record, policy, child.leads_group)
    records.put((mark, child.pid), encoded(record), summary)
