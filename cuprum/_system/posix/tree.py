"""The processes of one run: spawning its stages, and what is known of their descendants."""

import errno
import os
from collections.abc import Callable
from functools import partial

from cuprum._core.state import CleanupScope, Policy
from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import Descriptors
from cuprum._host.callbacks import Callback
from cuprum._host.system_errors import is_system_error
from cuprum._system import processes
from cuprum._system.posix.child import PosixChild
from cuprum._system.posix.pipes import SavedModes
from cuprum._system.posix.poller import Poller
from cuprum._system.posix.programs import check_executable
from cuprum._system.posix.records import Records, RunRecord, StageRecord, stage_summary
from cuprum._system.posix.spawn import Spawn
from cuprum._system.processes.table import walk_tree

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
