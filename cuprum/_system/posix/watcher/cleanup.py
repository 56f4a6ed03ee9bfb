"""What the watcher does once the user's program has died. It all happens on one thread.

The watcher rebuilds each run from its records, and has the usual executor and reducer stop it.
Meanwhile it keeps the dead program's ends of the runs' pipes open, so that the stages can clean up.
In this file, "we" are the watcher.
"""

import fcntl
import os
import resource
import signal
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from cuprum._core import events
from cuprum._core.reducer import step
from cuprum._core.state import CleanupScope, Policy, initial
from cuprum._engine.executor import Executor
from cuprum._engine.launch import Launch
from cuprum._engine.loop import Loop
from cuprum._engine.plan import NULL_DEVICE, Plan, StagePlan
from cuprum._engine.shared import ControlMessage, SharedRun
from cuprum._engine.system import Exit
from cuprum._host import native
from cuprum._system import processes
from cuprum._system.posix.held import receive_held_ends
from cuprum._system.posix.records import FileRecord, RunRecord, StageRecord, read_records
from cuprum._system.posix.system import PosixSystem
from cuprum._system.posix.tree import PosixChild, PosixTree

_DRAIN = 1_000_000_000
_NO_PID = 2**31 - 1
"""A pid that no process has, for a placeholder stage."""
_ANY_STAGE = StagePlan((), (), dict.fromkeys(range(3), NULL_DEVICE))
"""A placeholder for each stage in a rebuilt plan. Nothing is spawned, so only their number
matters."""


class _Orphan(PosixChild):
    """A stage of the dead program. It is not our child, so we cannot wait for it.

    Its exit can be seen only in the process table, and its status is never known.
    """

    def reap(self) -> Exit | None:
        if self.reaped_at is None:
            if self._is_running():
                return None
            self.reaped_at = processes.machine.now()
        self._context.poller.unwatch_exit(self.pid)
        return Exit(0, self.lingers)

    def _is_running(self) -> bool:
        entry = processes.machine.entry(self.pid)
        # A process that started after the stage was spawned has merely been given the same pid.
        return entry is not None and not entry.zombie and entry.started <= self.spawned_at


def main(records_file: int, held_ends: int | None = None) -> None:
    """Wait for the user's program to die, then remove its temporary files and stop its runs.

    The arguments are inherited descriptors: the file of records, and the queue of held pipe ends.
    """
    # The signal that stops the user's program may be sent to every process of its job or service.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Only the user's program has the other end of this pipe, so the read returns when it dies.
    native.os.read(0, 1)
    records = list(read_records(records_file))
    stages = defaultdict(list)
    for record in records:
        if isinstance(record, StageRecord):
            stages[record.mark].append(record)
        elif isinstance(record, FileRecord):
            with suppress(OSError):
                os.unlink(record.path)
    system = PosixSystem()
    loop = Loop(system, lambda search: search())
    runs = [record for record in records if isinstance(record, RunRecord)]
    trees = []
    # A shell session's run comes before those of its scripts, so that their trees can link to it.
    for record in sorted(runs, key=lambda each: each.outer_run is not None):
        shared = _rebuild(system, record, stages[record.mark])
        assert isinstance(shared.launch.tree, PosixTree)
        trees.append(shared.launch.tree)
        loop.runs[shared.launch] = executor = Executor(loop, shared, shared.state)
        loop.post(executor.read_inbox)
    if held_ends is not None:
        # The user's program may have raised its limit since it started us. The system closes any
        # descriptor that we receive beyond our own limit, and a stage would then see its input end.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        LeftoverPipes(loop, trees, held_ends)
    while not all(each.shared.done for each in loop.runs.values()):
        loop.turn(None)


def _rebuild(system: PosixSystem, record: RunRecord, stages: list[StageRecord]) -> SharedRun:
    """Make a run that looks as if it had been launched here, and then told to stop.

    A run that was already stopping gets no second stop signal. If its stages had all ended by
    themselves, its own ``leftovers`` option applies. Otherwise all its processes have to go.
    """
    was_stopping = any(stage.terminated for stage in stages)
    all_reaped = len(stages) >= record.stage_count and all(stage.reaped_at for stage in stages)
    had_ended = all_reaped and not was_stopping
    # A spawn that was under way is found by its mark, but the reducer needs a stage to begin with.
    stages = stages or [StageRecord(record.mark, _NO_PID, 0, 0, False, False)]
    policy = Policy(
        ok_codes=((0,),) * len(stages),
        outputs=0,
        fed=False,
        fail_fast=False,
        grace=record.grace,
        drain=_DRAIN,
        stop_signal=0 if was_stopping else record.stop_signal,
        leftovers=CleanupScope(record.leftovers) if had_ended else CleanupScope.EVERYTHING,
        stages_only=record.stages_only,
    )
    plan = Plan(record.mark, (_ANY_STAGE,) * len(stages), policy, spare=record.spare)
    plan = plan._replace(outer_run=record.outer_run)
    state, _ = step(initial(policy, None), events.Begun(system.now()))
    shared = SharedRun(Launch(plan, {}, {}), state, [])
    shared.launch.tree = _tree(system, plan, record.shared_group, stages)
    shared.launch.is_over = True
    shared.send(ControlMessage.LAUNCH_ENDED)
    shared.send(events.Stopped(system.now()))
    return shared


def _tree(
    system: PosixSystem, plan: Plan, shared_group: int | None, stages: list[StageRecord]
) -> PosixTree:
    tree = system.new_tree(plan, [])
    # We do not know when the run began, so no process may be ruled out as too old.
    tree.shared_group, tree.began = shared_group, 0
    for stage in stages:
        child = tree.add_child(stage.pid, _Orphan)
        child.spawned_at, child.reaped_at, child.lingers = stage[2:5]
    return tree


_CHECK_GAP = 50_000_000


class LeftoverPipes:
    """Stands in for the dead program at its ends of the runs' pipes, until the runs have stopped.

    Every end stays open, so no stage sees the end of its input or a hang-up. What the stages print
    is read and dropped, so none is blocked while it cleans up. This object has to be made before
    any stage is signalled.
    """

    def __init__(self, loop: Loop, trees: list[PosixTree], held: int) -> None:
        self._loop = loop
        self._trees = trees
        self._inputs: dict[int, int] = {}
        """Our descriptor for each pipe that a stage may still be reading, by the pipe's inode."""
        for end in receive_held_ends(held):
            if fcntl.fcntl(end, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                self._become_a_reader(end)
            else:
                self._drain(end)
        self._check_inputs_soon()

    def _become_a_reader(self, end: int) -> None:
        """Swap the write end of a pipe for a descriptor that can both read and write.

        Our signal may end the pipe's reader at once, while its writer is still cleaning up. With us
        as a second reader, the writer does not die of SIGPIPE.
        """
        with suppress(OSError):
            both_ways = os.open(f"/proc/self/fd/{end}", os.O_RDWR)
            self._inputs[os.fstat(end).st_ino] = both_ways
            os.close(end)

    def _drain(self, end: int) -> None:
        os.set_blocking(end, False)
        self._loop.system.watch(end, partial(self._read, end), False)

    def _read(self, end: int) -> None:
        if self._loop.system.read(end) == b"":
            self._loop.system.unwatch(end)  # Closing a pseudo-terminal would hang up on its child.

    def _check_inputs_soon(self) -> None:
        if self._inputs:
            self._loop.call_at(self._loop.system.now() + _CHECK_GAP, self._drain_unread_inputs)

    def _drain_unread_inputs(self) -> None:
        """Drain the pipes whose readers have gone. If we read one that a stage is still reading,
        that stage would get its input with pieces missing."""
        pids = {pid for tree in self._trees for pid in tree.known}
        pids |= {c.pid for tree in self._trees for c in tree.children if c.reaped_at is None}
        with suppress(OSError):  # A process that we cannot look at may be reading any of them.
            in_use = {inode for pid in pids for inode in _pipes_read_by(pid)}
            for inode in self._inputs.keys() - in_use:
                self._drain(self._inputs.pop(inode))
        self._check_inputs_soon()


def _pipes_read_by(pid: int) -> Iterator[int]:
    """Yield the inode of each pipe that the process has open for reading."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{name}"
            with suppress(FileNotFoundError):
                # The link's own permissions say which way the descriptor is open.
                target, is_readable = os.readlink(link), os.lstat(link).st_mode & stat.S_IRUSR
                if is_readable and target.startswith("pipe:["):
                    yield int(target[6:-1])
