"""Hands a run to a supervisor, and takes its launch through to the last spawn."""

import sys

from cuprum._core import events
from cuprum._core.early_ending import hand_over_time
from cuprum._core.state import State
from cuprum._engine.errors import CannotStart
from cuprum._engine.executor import Executor
from cuprum._engine.loop import Loop
from cuprum._engine.shared import ControlMessage, SharedRun
from cuprum._engine.supervisor import Engine
from cuprum._host import native
from cuprum._host.signals import is_system_error
from cuprum._options.budget import BudgetClock
from cuprum._run import early_ending
from cuprum._run.waiting import Steps


class Launcher:
    """Launches one run. The thread that begins the run does the spawning, through this object."""

    def __init__(self, shared: SharedRun, engine: Engine, budget: BudgetClock | None) -> None:
        self._shared = shared
        self._engine = engine
        self._budget = budget
        self._loop: Loop | None = None
        self._executor: Executor | None = None
        """This and the next are kept only until the launch has ended."""
        self._early_ending: early_ending.EarlyEnding | None = None

    @property
    def is_on_supervisor(self) -> bool:
        """Whether the present thread is the run's own supervisor, as it can be for a finalizer."""
        return self._loop is not None and native.thread.get_ident() in self._loop.threads

    @property
    def foreign_error(self) -> Exception | None:
        """An exception that ended the launch and was no refusal by the system. The usual source is
        a signal handler, and the caller has to get it as it is."""
        error = self._shared.launch.error
        return None if is_system_error(error) or isinstance(error, CannotStart) else error

    def register(self, state: State) -> bool:
        """Find the run a supervisor. If none can be had, note why and return False.

        This comes before any spawn, so that keeping the deadline never needs a new thread.
        """
        try:
            if sys.is_finalizing():  # A supervisor may look alive, but it never gets another turn.
                raise RuntimeError("cannot run a command while the interpreter is shutting down")
            while True:
                self._loop = loop = self._engine.loop_for_new_run()
                self._executor = executor = Executor(loop, self._shared, state)
                if self._engine.admit(loop, executor):
                    break
                self.unregister()  # That supervisor was just retiring.
        except (OSError, RuntimeError) as error:  # There is no descriptor or thread to be had.
            self._shared.launch.error = error
            return False
        self._shared.wake_supervisor = executor.wake
        return True

    def unregister(self) -> None:
        """Take the run back from its supervisor, if it has one, before anything is spawned."""
        if (loop := self._loop) is not None:
            loop.runs -= {each for each in loop.runs.copy() if each.shared is self._shared}
            # A supervisor sleeps with no timeout while any run is registered. If ours was the
            # last, it has to be woken or it would never retire.
            loop.system.wake()

    def begin(self) -> None:
        """Start to follow the budget, and prepare the launch. ``advance`` does the spawning."""
        assert self._loop is not None
        if self._budget is not None:
            # Another thread may pause or resume the budget at any moment. We add our listener
            # before we read the deadline, so that a change between the two steps cannot be missed.
            self._budget.listeners.add(self._follow_budget)
            if self._budget.deadline() != self._shared.state.budget:
                self._follow_budget()
        self._shared.launch.begin(self._loop.system)
        # The supervisor has to set its timer now. If one spawn of a pipeline is slow, the deadline
        # must be able to prevent the next.
        if len(self._shared.plan.stages) > 1:
            self._shared.send(ControlMessage.STAGE_SPAWNED)

    def advance(self) -> int | None:
        """Spawn what can be spawned. Return when to call again, or None if there is no more."""
        while (wait := self._shared.launch.advance()) is not None:
            self._shared.send(ControlMessage.STAGE_SPAWNED)
            if wait:
                return self._engine.now() + wait
        return None

    def try_early_ending(self, state: State, *, may_block: bool) -> Steps[None]:
        """If the run is simple enough, spawn it, and see whether it ends without the supervisor.

        ``end`` has to follow in any case.
        """
        launch, hand_over_at = self._shared.launch, hand_over_time(state, self._engine.now())
        if hand_over_at is None or not (self._engine.threaded and early_ending.is_available()):
            return
        if self.advance() is None and launch.children and not launch.error and self._executor:
            self._early_ending = early_ending.EarlyEnding(self._executor)
            yield from self._early_ending.steps(hand_over_at, may_block=may_block)

    def end(self) -> None:
        """End the launch, complete or not, and give the supervisor its descriptors."""
        self._shared.launch.end()
        if self._early_ending is not None:
            self._early_ending.close()
        self._executor = self._early_ending = None
        self._shared.send(ControlMessage.LAUNCH_ENDED)

    def stop_following_budget(self) -> None:
        if self._budget is not None:
            self._budget.listeners.discard(self._follow_budget)

    def _follow_budget(self) -> None:
        """Tell the supervisor of the budget's present deadline.

        A thread that pauses the budget races with one that resumes it, and their messages could
        arrive in the wrong order. The run would then keep a stale deadline, or none at all. So each
        reads the deadline again after it has sent its message, and sends another if it has moved.
        """
        assert self._budget is not None
        while not self._shared.is_inherited:
            limit = self._budget.deadline()
            self._shared.send(events.BudgetMoved(self._engine.now(), limit))
            if self._budget.deadline() == limit:
                return
