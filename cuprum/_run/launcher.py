"""The part of a run that exists from its start: its clocks, its launch, and its supervisor."""

import sys

from cuprum._core import events
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.idle import watch_from
from cuprum._core.reducer import step
from cuprum._core.state import initial
from cuprum._engine.errors import CannotStart
from cuprum._engine.executor import Executor
from cuprum._engine.launch import Launch
from cuprum._engine.loop import Loop
from cuprum._engine.shared import ControlMessage, SharedRun
from cuprum._host import event_loops, native
from cuprum._host.signals import is_system_error
from cuprum._host.threads import Callback
from cuprum._remote.planning import remote_stage_makers
from cuprum._run.planning import PlannedRun
from cuprum._system.engines import current_engine


class Launcher:
    """Launches one run, and stands for it in the supervisor's loop.

    The thread that begins the run does the spawning, through this object. What the supervisor needs
    for the run is built on demand, since a run that ends early never needs it.
    """

    loop: Loop
    """The loop of the run's supervisor. ``register`` sets it."""

    def __init__(self, planned: PlannedRun, on_event_loop: bool, listeners: list[Callback]) -> None:
        """Nothing starts yet, but the run's timeout counts from here."""
        self.engine = engine = current_engine()
        self.planned, self.on_event_loop, self.listeners = planned, on_event_loop, listeners
        self.started_at = now = engine.now()
        self.start_time = native.time.time()
        """The same moment, in seconds since the epoch."""
        self.earlier_ctrl_cs = event_loops.ctrl_c_count() if on_event_loop else None
        """See ``StopRequests``."""
        length, self._budget = planned.request.settings.timeout, planned.request.budget
        self.timeout = None if length is None else Deadline(Clock.TIMEOUT, length, now + length)
        self.first_budget = self._budget.deadline() if self._budget else None
        remote_stages = remote_stage_makers(planned.plan, self.timeout and self.timeout.expires_at)
        self.launch = Launch(planned.plan, planned.functions, remote_stages)
        self.is_registered = self.is_unsupervised = False
        """The first says that ``loop`` is sure to serve the run. The second says that the launch
        has ended, and that the supervisor was not told."""
        self.owner: dict[None, bool] = {}
        """Empty at first, and then whether the supervisor has the run. See ``claim``."""
        self._shared: list[SharedRun] = []
        self._executor: Executor | None = None

    @property
    def shared(self) -> SharedRun:
        # Several threads may build one at once. An append is atomic, so all agree on the first.
        if not self._shared:
            settings = self.planned.request.settings
            window, counts_work = settings.idle_timeout, settings.idle_on == "work"
            idle = None if window is None else watch_from(window, counts_work, self.started_at)
            state = initial(self.launch.plan.policy, self.timeout, idle, self.first_budget)
            self._shared.append(SharedRun(self.launch, state, self.listeners, self.wake))
        return self._shared[0]

    @property
    def is_on_supervisor(self) -> bool:
        """Whether the present thread is the run's own supervisor, as it can be for a finalizer."""
        return self.is_registered and native.thread.get_ident() in self.loop.threads

    @property
    def foreign_error(self) -> Exception | None:
        """An exception that ended the launch and was no refusal by the system. The usual source is
        a signal handler, and the caller has to get it as it is."""
        error = self.launch.error
        return None if is_system_error(error) or isinstance(error, CannotStart) else error

    def register(self) -> bool:
        """Find the run a supervisor, and prepare the launch. If none can be had, return False.

        This comes before any spawn, so that keeping the deadline never needs a new thread.
        """
        while self.launch.error is None and not self.is_registered:
            try:
                if sys.is_finalizing():  # A supervisor may look alive, but never gets another turn.
                    raise RuntimeError(
                        "cannot run a command while the interpreter is shutting down"
                    )
                self.loop = loop = self.engine.loop_for_new_run()
                self.launch.begin(loop.system)
                self.is_registered = self.engine.admit(loop, self.launch, self)
                if not self.is_registered:  # That supervisor was just retiring.
                    self.unregister()
            except (OSError, RuntimeError) as error:  # There is no descriptor or thread to be had.
                self.launch.error = error
        if self.is_registered and self._budget is not None:
            # Another thread may pause or resume the budget at any moment. We add our listener
            # before we read the deadline, so that a change between the two steps cannot be missed.
            self._budget.listeners.add(self._follow_budget)
            if self._budget.deadline() != self.first_budget:
                self._follow_budget()
        return self.is_registered

    def unregister(self) -> None:
        """Take the run back from its supervisor, if it has one, before anything is spawned."""
        if hasattr(self, "loop"):
            self.loop.runs.pop(self.launch, None)
            # A supervisor sleeps with no timeout while any run is registered. If ours was the
            # last, it has to be woken or it would never retire.
            self.loop.system.wake()

    def advance(self) -> int | None:
        """Spawn what can be spawned. Return when to call again, or None if there is no more."""
        # The supervisor has to set its timer now. If one spawn of a pipeline is slow, the deadline
        # must be able to prevent the next.
        if len(self.launch.plan.stages) > 1:
            self.shared.send(ControlMessage.STAGE_SPAWNED)
        while (wait := self.launch.advance()) is not None:
            self.shared.send(ControlMessage.STAGE_SPAWNED)
            if wait:
                return self.engine.now() + wait
        return None

    def end(self) -> None:
        """End the launch, complete or not, and give the supervisor its descriptors."""
        self.launch.end()
        self.shared.send(ControlMessage.LAUNCH_ENDED)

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
        while not self.shared.is_inherited:
            limit = self._budget.deadline()
            self.shared.send(events.BudgetMoved(self.engine.now(), limit))
            if self._budget.deadline() == limit:
                return

    def wake(self, delay: int) -> None:
        """Have the supervisor read the run's inbox, after ``delay`` nanoseconds.

        Messages that are sent before the run is registered are read at the first wake-up.
        """
        if self.is_registered:
            self.claim(for_supervisor=True)  # A run that has had a message cannot end early.
            self.loop.post(self.read_inbox, delay)

    def claim(self, *, for_supervisor: bool) -> bool:
        """Make one side the run's owner unless it has one, and return whether that side owns it.

        The owner reaps the processes, reads the pipes and publishes the end. The supervisor and the
        caller race for a run that may end early. ``setdefault`` tests and sets in one step, so
        exactly one of them wins, and can still tell so after an exception has interrupted it.
        """
        return self.owner.setdefault(None, for_supervisor) is for_supervisor

    # Only the supervisor calls the rest. If the caller owns the run and cannot finish it, the
    # caller gives it up and wakes the supervisor again.

    def read_inbox(self) -> None:
        if self.claim(for_supervisor=True):
            if self._executor is None:
                state, _ = step(self.shared.state, events.Begun(self.started_at))
                self._executor = Executor(self.loop, self.shared, state)
                if self.is_unsupervised:
                    self.shared.inbox.appendleft(ControlMessage.LAUNCH_ENDED)
            self._executor.read_inbox()

    def end_by_force(self, error: BaseException) -> None:
        if self.claim(for_supervisor=True):
            # The reducer may be what has failed, so we do not ask it for the first step.
            self._executor = self._executor or Executor(self.loop, self.shared, self.shared.state)
            self._executor.end_by_force(error)
