"""The caller's end of a run: it registers the run, launches it, and passes requests on."""

import os
import sys

from cuprum._core import events, requests
from cuprum._core.effects import Action, Effect
from cuprum._core.reducer import step
from cuprum._engine.executor import Executor
from cuprum._engine.shared import SharedRun
from cuprum._engine.supervisor import Engine
from cuprum._host import native, shutdown
from cuprum._host.interrupts import is_interruption


class Handover:
    """For the caller's side, on any thread. It takes no lock, and waits only for a new supervisor.

    Wherever an exception cuts ``submit`` short, ``end_launch`` puts things right.
    """

    def __init__(self, engine: Engine, run: SharedRun) -> None:
        self.engine = engine
        self.run = run
        self.executor: Executor | None = None
        self.user_error: BaseException | None = None
        """What the caller's own iterable, sink or callback raised."""
        self._pid = os.getpid()
        self._admitted = False

    @property
    def is_inherited(self) -> bool:
        """Whether we are a forked child, which must not touch its parent's run."""
        return os.getpid() != self._pid

    @property
    def is_on_own_thread(self) -> bool:
        """Whether a finalizer has called us on a thread that the run needs in order to end."""
        return self.executor is not None and native.thread.get_ident() in self.executor.loop.threads

    def submit(self) -> None:
        """The run is registered before anything is spawned, so its deadline needs nothing new."""
        run = self.run
        # The supervisor takes this step again when it first looks, and comes to the same state.
        _, effects = step(run.state, events.Begun(run.started_at))
        try:
            if sys.is_finalizing():  # A supervisor may look alive, but it never gets another turn.
                raise RuntimeError("cannot run a command while the interpreter is shutting down")
            while not self._admitted:
                self._withdraw()
                self.executor = Executor(self.engine.loop_for_new_run(), run)
                self._admitted = self.engine.admit(self.executor.loop, self.executor)
        except (OSError, RuntimeError) as error:  # No descriptor or thread for a supervisor.
            if is_interruption(error):
                raise
            run.launch.error = error
        # After the admission: either the signal's handler sees this run, or we see its signal.
        if (signal := shutdown.signal_for_this_thread()) is not None:
            run.host_signal = signal
            self.tell(events.Cancelled(self.engine.now()))
        elif self._admitted and self.executor is not None and Effect(Action.LAUNCH) in effects:
            run.launch.begin(self.executor.loop.system)
            if len(run.plan.stages) > 1:
                self.notify()  # If one spawn is slow, the deadline has to prevent the next.
        self.advance_launch()

    def advance_launch(self) -> int | None:
        """When to call again, if it has to wait."""
        while (wait := self.run.launch.advance()) is not None:
            self.notify()
            if wait:
                return self.engine.now() + wait
        self.end_launch()
        return None

    def end_launch(self) -> None:
        run = self.run
        run.launch.end()
        self.notify()
        if not self._admitted and not run.done:  # No supervisor knows of it, so end it here.
            self._withdraw()
            now, state = self.engine.now(), run.state
            for event in (events.Begun(run.started_at), *run.requests, events.SpawnFailed(now, 0)):
                state, _ = step(state, event)
            run.state, run.finished_at, run.done = state, now, True
            run.notify()

    def tell(self, request: requests.Request) -> None:
        self.run.requests.append(request)
        self.notify()

    def fail(self, error: BaseException) -> None:
        self.user_error = self.user_error or error
        self.tell(requests.for_error(self.engine.now()))

    def notify(self) -> None:
        if self._admitted and self.executor is not None:
            self.executor.notify()

    def _withdraw(self) -> None:
        if self.executor is not None:
            self.executor.loop.runs.discard(self.executor)
            self.executor.loop.post(bool)  # It may have stayed only for this run.
