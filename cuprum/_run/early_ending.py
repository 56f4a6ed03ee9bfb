"""The caller's side of an unsupervised run, which it may conclude without the supervisor.

``_core/early_ending.py`` explains the idea and makes the decisions. The run has been launched in
the usual way, and gets its result in the usual way. Only what lies between is done here.

Whatever happens on the way, ``EarlyEnding.close`` is called afterwards, and is called again if an
exception interrupts it. Until the run is ``done``, every step leaves it fit to be handed over.
"""

import sys

from cuprum._core import early_ending as core
from cuprum._core import events
from cuprum._core.early_ending import Move
from cuprum._engine.executor import Executor
from cuprum._engine.shared import ControlMessage, Owner
from cuprum._engine.system import Child
from cuprum._host import native, threads
from cuprum._run.waiting import Readable, Steps

if sys.platform == "linux":
    from cuprum._system.posix.exit_watch import ExitWatch, new_exit_watch
    from cuprum._system.posix.system import PosixSystem
    from cuprum._system.posix.watcher.process import is_worker


def is_available() -> bool:
    """Whether this program's runs may end early.

    Green threads need their hub to do the waiting. In a worker of ``multiprocessing``, the
    supervisor has to stop its watcher at the end of each run.
    """
    return sys.platform == "linux" and not threads.has_green_threads() and not is_worker()


class EarlyEnding:
    """One run's chance to end early. Only the thread or task that launched the run uses it."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._loop, self._shared = executor.loop, executor.shared

    def steps(self, hand_over_at: int, *, may_block: bool) -> Steps[None]:
        """Wait for the run to end early, or to need the supervisor. Its launch must be complete.

        Unless it ``may_block``, this leaves the waiting to the driver.
        """
        assert sys.platform == "linux"
        loop, shared, launch = self._loop, self._shared, self._shared.launch
        (child,), now = launch.children, loop.system.now
        for end in launch.child_ends:
            loop.system.close_end(end, launch.ends)
        if (watch := new_exit_watch(child.pid, launch.outputs.values())) is None:
            return
        try:
            # The supervisor is not woken, and finds this message whenever it takes the run over. If
            # a request from another thread has already made it do so, it may have looked too soon.
            # It claims the run before it reads the inbox, so we append before we ask for the owner.
            shared.inbox.append(ControlMessage.LAUNCH_ENDED)
            loop.leave_unsupervised(self._executor, watch.descriptor, hand_over_at)
            move = Move.WAIT
            while move is Move.WAIT and shared.owner is None:
                if not may_block:
                    yield Readable(watch.descriptor, hand_over_at)
                seen = watch.look(threads.limited((hand_over_at - now()) / 1e9) * may_block)
                shared.refuse_if_inherited()
                seen_at, most = now(), shared.plan.max_output
                move, at = core.next_move(seen, len(watch.unread), most, seen_at, hand_over_at)
                if at != hand_over_at:
                    loop.leave_unsupervised(self._executor, watch.descriptor, hand_over_at := at)
            # The process has exited by now, so no deadline depends on us while we own the run.
            if move is Move.CONCLUDE and shared.claim(Owner.CALLER) and len(shared.inbox) == 1:
                self._conclude(child, watch, seen_at)
        finally:
            loop.unsupervised.pop(self._executor, None)
            watch.close()

    def _conclude(self, child: Child, watch: "ExitWatch", exited_at: int) -> None:
        """Reap the process, and publish the run's end if the reducer has nothing more to do."""
        shared = self._shared
        if (exit := child.reap()) is None:
            return
        exited = events.Exited(exited_at, 0, exit.returncode, exit.lingers)
        if ending := core.ended_early(shared.plan.policy, child.pid, exited):
            for index, pipe in shared.launch.outputs.items():
                if watch.unread[pipe]:
                    shared.captures[index].add(native.os.read(pipe, watch.unread[pipe]))
            shared.ledger = shared.ledger.with_exit(0, exit.rusage)
            state, shared.verdict = ending
            shared.finish(state, exited_at)

    def close(self) -> None:
        """Release all that a run holds if it has ended early, and otherwise give the run up."""
        shared, launch = self._shared, self._shared.launch
        if not (shared.done and shared.owner is Owner.CALLER):
            return shared.give_to_supervisor()
        assert sys.platform == "linux" and isinstance(launch.system, PosixSystem)
        for end in launch.outputs.values():
            launch.system.close_end(end, launch.ends, has_ended=True)
        if launch.tree is not None:
            launch.tree.close()
        self._loop.runs.discard(self._executor)
        self._loop.keep_sweeping()
