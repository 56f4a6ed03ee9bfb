"""The caller's side of one run, from its plan to its result.

The supervisor keeps the deadline and ends the processes, and so that nothing can delay it, it runs
none of the user's code. All the rest is done on the caller's side: spawning, calling sinks and
observers, committing files, and building the result. Nothing here blocks. Whoever waits calls
``poll`` each time it is woken, and ``poll`` does whatever the run's phase allows:

    PLANNED     nothing exists yet but the plan
    LAUNCHING   the supervisor knows of the run, and the caller opens its files and spawns it
    SUPERVISED  the supervisor is in charge, and we serve the user's sinks, callbacks and input
    CONCLUDING  the processes are gone; atomic files are put in place, and the result is built
    CONCLUDED   the run has its result

A run only moves forward, and may skip phases. If an exception interrupts the caller, the driver
calls ``interrupt`` and then polls on, so the run goes through the same phases to its end.

A ``Run`` is all that a feature sees of the engine. It hands out ``input``, ``output`` and ``tree``,
each of which offers what can safely be done to a run from any thread.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from cuprum._core import events, requests
from cuprum._core.deadlines import soonest
from cuprum._core.reducer import step
from cuprum._core.requests import Interruption, Request
from cuprum._core.state import Outcome, RunPhase, State
from cuprum._core.verdict import Commit, ErrorSource, error_source, verdict
from cuprum._engine.errors import CannotWrite
from cuprum._engine.loop import Loop
from cuprum._host import event_loops, native
from cuprum._host.threads import Callback, never, new_thread, try_in_raw_thread
from cuprum._results import failures
from cuprum._results.messages import RunView
from cuprum._results.result import Result
from cuprum._run.atomic_files import AtomicFiles
from cuprum._run.handles import RunInput, RunOutput, RunTree
from cuprum._run.invocation import Invocation
from cuprum._run.launcher import Launcher
from cuprum._run.planning import PlannedRun, label_of
from cuprum._run.recording import record
from cuprum._run.stopping import StopRequests
from cuprum._run.user_code import UserCode
from cuprum._run.waiting import Steps, drive
from cuprum._system.engines import supervisor_threads

active: "dict[Launcher, Callable[[], Run]]" = {}
"""The runs on real processes that have begun and have no result yet. Each adds and removes itself,
from any thread. The value gives the ``Run``, which an ``UnsupervisedRun`` builds only if asked."""


def active_runs() -> "list[Run]":
    """The runs in ``active``, without those that a fork has copied from our parent.

    Other threads add and remove runs at any time. Copying a dict is atomic, whereas a loop over the
    dict itself would raise if its size changed.
    """
    return [run() for each, run in active.copy().items() if not each.shared.is_inherited]


class Phase(Enum):
    """Where a run is, on the caller's side. The top of this file says what each means."""

    PLANNED = auto()
    LAUNCHING = auto()
    SUPERVISED = auto()
    CONCLUDING = auto()
    CONCLUDED = auto()


class Run(Invocation):
    """One run, for every entry point. Any thread may ask something of it, or wait for it.

    None of its parts refers back to it. A cycle would keep all the output in memory until the next
    garbage collection.
    """

    def __init__(
        self,
        start: PlannedRun | Launcher,
        *,
        on_event_loop: bool = False,
        in_main_block: bool = False,
        earlier: tuple[Result, ...] = (),
        will_retry: Callable[[Result], bool] | None = None,
    ) -> None:
        """Prepare a run, without starting anything. Its timeout counts from here.

        If ``start`` is a launcher, we go on from wherever that has got to. Otherwise
        ``on_event_loop`` says whether a task owns the run. ``in_main_block`` says that a ``with``
        block of the main thread does. The last two arguments are for ``retry``: the results of the
        failed attempts, and a function that says whether another attempt will follow this one.
        """
        launcher = start if isinstance(start, Launcher) else Launcher(start, on_event_loop, [])
        self._launcher, self.started_at = launcher, launcher.started_at
        self.engine, self.planned = engine, planned = launcher.engine, launcher.planned
        self.plan, self.secrets = plan, secrets = planned.plan, planned.secrets
        self.settings = settings = planned.request.settings
        self.on_event_loop, self.listeners = launcher.on_event_loop, launcher.listeners
        self.is_error_seen = False
        """Whether the caller has had the outcome, so that leaving a block need not raise it."""
        self.is_waited_for = False
        """Whether anyone has begun to wait for the run. The thread that calls a live run's
        callbacks holds back a moment for this, so that the caller has its ``Process`` first."""
        self._phase = Phase.LAUNCHING if launcher.is_registered else Phase.PLANNED
        self._earlier, self._will_retry = earlier, will_retry
        self._recorded_source: ErrorSource | None = None
        """What the error in the run's result is about."""
        self._results: list[Result] = []
        """Every result that was built for the run, of which the first counts. See ``_conclude``."""

        self._shared = shared = launcher.shared
        codec = settings.encoding, settings.errors
        self.view: RunView = RunView(shared, secrets, label_of(settings, secrets), codec)
        self.tree = RunTree(shared, engine)
        self.output = RunOutput(shared, settings)
        ctrl_cs = launcher.earlier_ctrl_cs
        self.stop_requests = StopRequests(shared, engine, settings, ctrl_cs, in_main_block)
        self.user_code = UserCode(planned, self.view, self.stop_requests, self.on_event_loop)
        self.input = RunInput(planned, shared, self.stop_requests)
        self._atomic_files: AtomicFiles | None = None
        if plan.policy.atomic_outputs:
            self._atomic_files = AtomicFiles(planned, shared, self.user_code.fail)

    # Where it is

    @property
    def state(self) -> State:
        """The reducer's state, as the supervisor last published it."""
        return self._shared.state

    @property
    def is_done(self) -> bool:
        """Whether the supervisor has finished with it. The result may take a moment more."""
        return self._shared.done

    # Starting

    def begin(self) -> None:
        self.user_code.trace()
        if self.engine.threaded:
            active[self._launcher] = lambda: self
        state, _ = step(self._shared.state, events.Begun(self.started_at))
        # This races with the handler of ``handle_signals``, which notes its signal and then stops
        # all the ``active`` runs. We have joined them before we look for a signal, so either the
        # handler sees this run or we see the signal. Otherwise the run could start and be missed.
        if (request := self.stop_requests.for_earlier_program_signal()) is not None:
            self._end(request)
        elif state.phase is RunPhase.FINISHED:  # Its deadline had passed before it began.
            self._end_unstarted(state)
        elif not self._launcher.register():
            self._end_unstarted(step(state, events.SpawnFailed(self.engine.now(), 0))[0])
        else:
            self._phase = Phase.LAUNCHING
            self._advance_launch()

    def _advance_launch(self) -> int | None:
        """Spawn what can be spawned, and end the launch if nothing is left.

        Return when to call again, if the launch has to wait for a FIFO or a busy program.
        """
        if self._phase is not Phase.LAUNCHING:
            return None
        if (again := self._launcher.advance()) is not None:
            return again
        self._end_launch()
        error, launch = self._launcher.foreign_error, self._shared.launch
        if error is not None and len(launch.children) == len(self.plan.stages):
            # A signal handler raised just after the last spawn, so the supervisor sees no failure.
            self.user_code.fail(error)
        return None

    def _end_launch(self) -> None:
        self._launcher.end()
        if self._atomic_files is not None:
            self._atomic_files.start_writing(may_use_a_thread=self.engine.threaded)
        self._phase = Phase.SUPERVISED

    def _end_unstarted(self, state: State) -> None:
        """Finish a run that has spawned nothing. We publish its end in place of a supervisor."""
        self._launcher.unregister()
        self._shared.finish(state, self.engine.now())
        if self._atomic_files is not None:
            self._atomic_files.start_writing(may_use_a_thread=False)
        self._phase = Phase.SUPERVISED

    # Waiting

    def poll(self) -> int | None:
        if self._phase is Phase.CONCLUDED:
            return None
        self._shared.refuse_if_inherited()
        again, files, user_code = self._advance_launch(), self._atomic_files, self.user_code
        if user_code.thread not in (None, threading.get_ident()):
            return again
        if self._phase in (Phase.LAUNCHING, Phase.SUPERVISED):
            # This races with the supervisor, which queues its last output and events and then sets
            # ``done``. So we read ``done`` before we serve. If we read it afterwards, output that
            # came between the two steps would never be delivered.
            is_done = self._shared.done
            again = soonest(again, user_code.serve())
            is_served = again is None and not user_code.is_awaiting
            if (files is None or files.is_written()) and is_done and is_served:
                if user_code.is_spool_waiting:
                    will_retry = self._will_retry is not None and self._will_retry(self._record())
                    user_code.end_attempt(is_last=not will_retry)
                    return self.engine.now()
                if self._shared.crashed:
                    self.stop_requests.tell(requests.for_error(self.engine.now()))
                if files is not None:
                    in_thread = self.on_event_loop and self.engine.threaded
                    files.commit_if_deserved(self.stop_requests.made, in_thread=in_thread)
                self._phase = Phase.CONCLUDING
        if self._phase is Phase.CONCLUDING and not (files and files.is_committing):
            self._conclude()
        return again

    def until(self, condition: Callable[[], object], deadline: int | None = None) -> Steps[bool]:
        """Wait for the condition. Return False if the result or the deadline comes first."""
        self.is_waited_for = True
        while True:
            again = self.poll()
            is_over = self.result is not None
            if condition():
                return True
            if is_over or (deadline is not None and self.engine.now() >= deadline):
                return False
            if self._launcher.is_on_supervisor:
                raise RuntimeError("a finalizer cannot wait for a run on that run's own supervisor")
            yield soonest(again, deadline)

    def until_result(self, deadline: int | None = None) -> Steps[Result | None]:
        """Wait for the result and return it, or return None if the deadline comes first."""
        yield from self.until(never, deadline)
        return self.result

    def until_spawned(self) -> Steps[None]:
        """Begin, and raise if the run cannot start.

        No callback runs yet, since it may want the ``Process``, which the caller has still to get.
        """
        self._shared.notifies_start = True
        self.begin()
        while not self.has_spawned and not self.is_done:
            yield self._advance_launch()
        if not self.has_spawned:
            yield from self.until_result()
        has_failed = self.state.stages[0].pid is None or self.state.cause is Outcome.SPAWN_FAILED
        if has_failed or self._launcher.foreign_error:
            yield from self.until_result()
            self.checked_result()

    def deadline(self, timeout: int | None) -> int | None:
        """The time at which a wait of that length would end, if it began now."""
        return None if timeout is None else self.engine.now() + timeout

    def notify(self) -> None:
        """Wake all who wait for this run, so that they look at their conditions again."""
        self._shared.notify()

    # Ending it

    def stop(self) -> None:
        self.stop_requests.tell(events.Stopped(self.engine.now()))

    def interrupt(self, interruption: BaseException) -> None:
        why = self.stop_requests.classify(interruption)
        self._end(requests.for_interruption(self.engine.now(), why))

    def leave(self, error: BaseException | None = None) -> None:
        """Stop the run, since its owner is done with it. ``error`` ended the owner's block."""
        now, classify = self.engine.now(), self.stop_requests.classify
        why = None if error is None else requests.for_exception_in_block(now, classify(error))
        self._end(why or events.Stopped(now))

    def end_block(self, *, is_failed: bool = False, is_read_as_file: bool = False) -> None:
        """Tell the run that the ``with`` block that owns it has ended.

        If the block ``is_failed``, the run is stopped. Otherwise ``requests.for_end_of_block``
        decides whether to stop the run or to let it finish.
        """
        now = self.engine.now()
        request = requests.for_end_of_block(now, self.input.progress, is_read_as_file)
        if is_failed:
            request = requests.for_exception_in_block(now, Interruption.ORDINARY)
        if request is not None:
            self._end(request)

    def _end(self, request: Request) -> None:
        """Pass on a request to end the run, and cut short a launch that has not finished."""
        if self._phase is Phase.CONCLUDED or self.tree.is_inherited:
            return
        request = self.stop_requests.tell_unless_already_signalled(request)
        if self._phase is Phase.PLANNED:
            self._end_unstarted(step(self._shared.state, request)[0])
        elif self._phase is Phase.LAUNCHING:
            self._end_launch()

    def until_stopped(self) -> Steps[None]:
        """Wait for the result of a run that has been told to end.

        After a second interruption this waits only for the processes, and may leave no result.
        """
        if self.tree.is_inherited:
            return
        made = self.stop_requests.made
        yield from self.until(lambda: self.is_done and requests.is_impatient(made))
        if self.result is None:  # A callback or a commit is stuck in another thread.
            if self._atomic_files is None or self._atomic_files.give_up():
                self._shared.launch.close_files()
            self.conclude_later()

    def until_left(self, error: BaseException | None) -> Steps[None]:
        """The wait that follows ``leave`` or ``end_block``.

        The garbage collector may be what has left the block. We may then be on the supervisor's
        thread, or in a coroutine that is being closed, and neither of those can wait.
        """
        is_closing = self.on_event_loop and isinstance(error, GeneratorExit)
        on_supervisor = native.thread.get_ident() in supervisor_threads()
        if on_supervisor or (is_closing and not event_loops.in_task()):
            self.conclude_later()
        else:
            yield from self.until_stopped()

    def conclude_later(self) -> None:
        """Arrange for the run to get its result even if nobody ever waits for it.

        This needs a thread, but only once the supervisor has finished with the run.
        """
        if not self.tree.is_inherited:
            self.listeners.append(listener := _conclusion_listener(self))
            # The supervisor may have finished before we added the listener, and would then never
            # call it. So we call it once ourselves. A second call does no harm.
            listener()

    # The result

    def _record(self, amend: Callable[[Result, bytes], Result] | None = None) -> Result:
        """Build a result from the run's present state. For ``amend``, see ``RunRequest``."""
        commit = Commit.NOT_TRIED if self._atomic_files is None else self._atomic_files.commit
        shared, made = self._shared, self.stop_requests.made

        judge = partial(verdict, shared.state, made, commit=commit)
        result = record(self._launcher, judge, self._earlier)
        if amend is not None:
            remote_stages = self._shared.launch.remote_stages.values()
            result = amend(result, b"".join(each.saved for each in remote_stages))
        if not result.ok and (error := self._error_of(result, check=True)) is not None:
            # The error is made from the result, so it can only be added now. Nobody has seen it.
            vars(result)["_error"] = failures.record_of(self.view, result, error)
        return result

    def _conclude(self) -> None:
        """Build the result, tell the observers, and wake all who wait for the run."""
        self._shared.launch.close_files()
        self._launcher.stop_following_budget()
        # Two waiting threads, or a thread and its own signal handler, may get here at once. Each
        # appends the result that it has built. An append is atomic, so all agree on which came
        # first, and only the builder of that result tells the observers. If each tested and set
        # ``self.result``, both could pass the test: observers would hear of the end twice, and two
        # callers could get different objects.
        self._results.append(mine := self._record(self.planned.request.amend))
        self.user_code.finish(mine if self._results[0] is mine else None)
        self._will_retry = None
        active.pop(self._launcher, None)
        self.result = self._results[0]
        self._phase = Phase.CONCLUDED
        self._shared.notify()

    def error(self) -> BaseException | None:
        assert self.result is not None
        return self._error_of(self.result, self.settings.check)

    def _error_of(self, result: Result, check: bool) -> BaseException | None:
        """The exception that the run should raise, if any. The core picks among several causes."""
        user_error, signal = self.user_code.error, self.stop_requests.program_signal
        troubles = {
            ErrorSource.USER_CODE: user_error,
            ErrorSource.SIGNAL_HANDLER: self._launcher.foreign_error,
            ErrorSource.SUPERVISOR_CRASH: self._shared.fault if self._shared.crashed else None,
            ErrorSource.PROGRAM_SIGNAL: signal,
            ErrorSource.SYSTEM_CALL: self._shared.fault,
        }
        happened = [source for source, trouble in troubles.items() if trouble is not None]
        if result.ok and not happened:
            return None
        source = error_source(self.state, result.outcome, check, happened)
        # Words are slow to find, so we do not look for them again if the result has this error.
        if source is self._recorded_source and (error := result.error) is not None:
            return error
        if result.error is None:
            self._recorded_source = source
        if source is ErrorSource.USER_CODE and isinstance(user_error, CannotWrite):
            return failures.write_failed(self.view, result, user_error)
        if source is ErrorSource.PROGRAM_SIGNAL:
            return failures.interrupted(self.view, result, signal or 0)
        if isinstance(trouble := source and troubles.get(source), BaseException):
            return trouble
        return None if source is None else failures.error_for(self.view, result, source)

    def checked_result(self) -> Result:
        self.is_error_seen = True
        return super().checked_result()


def _conclusion_listener(run: Run) -> Callback:
    """A listener that sees a run through to its result, once the supervisor has finished it."""

    def poll_in_simulation(loop: Loop) -> None:
        if (again := run.poll()) is not None:
            loop.call_at(again + 1, partial(poll_in_simulation, loop))

    if not run.engine.threaded:
        loop = run.engine.loop_for_new_run()
        return partial(loop.post, partial(poll_in_simulation, loop))

    def conclude() -> None:
        if run.on_event_loop:  # Its task may never run again, so this thread takes over.
            run.user_code.thread = threading.get_ident()
        drive(run, run.until_result())

    # The supervisor and the caller may both call the listener. Only one of them can pop the thread
    # from this list, so it is started once, and the other gets an IndexError.
    unstarted = [new_thread("cuprum-conclusion", conclude)]

    def start_once() -> None:
        # If no thread can be had, the run is left to the next wait, or to the interpreter's exit.
        with suppress(IndexError, RuntimeError):
            unstarted.pop().start()

    def start_when_done() -> None:
        # We may be on the supervisor, which must take no lock, and starting an ordinary thread
        # takes several. So a raw thread starts it for us.
        if unstarted and run.is_done and run.result is None:
            try_in_raw_thread(start_once)

    return start_when_done
