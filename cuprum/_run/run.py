"""The caller's side of one run, from its plan to its result.

The supervisor keeps the deadline and ends the processes, and for that it runs none of the user's
code. All the rest is done here: spawning, calling sinks and observers, committing files, and
building the result. Nothing here blocks. Whoever waits calls ``poll`` whenever it is woken, and
``poll`` does whatever the run's phase allows:

    PLANNED     nothing exists yet but the plan
    LAUNCHING   the supervisor knows of the run, and the caller opens its files and spawns it
    SUPERVISED  the supervisor is in charge, and we serve the user's sinks, callbacks and input
    COMMITTING  all is over, and a thread is putting the atomic files in place
    CONCLUDING  only the result is still to be built
    CONCLUDED   the run has its result

A run only moves forward, and may skip phases. If an exception interrupts the caller, the driver
calls ``interrupt`` and then polls on, so the run goes through the same phases to its end.
"""

import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import partial

from cuprum._core import events, requests
from cuprum._core.idle import watch_from
from cuprum._core.reducer import step
from cuprum._core.requests import InputProgress, Interruption, Request
from cuprum._core.state import CleanupScope, Outcome, RunPhase, State, StopReason, initial
from cuprum._core.timeouts import Clock, Deadline, soonest
from cuprum._core.verdict import Commit, commits_files, raises, verdict
from cuprum._engine.executor import Executor
from cuprum._engine.launch import Launch
from cuprum._engine.loop import Loop
from cuprum._engine.plan import FilePlan, Route
from cuprum._engine.shared import News, SharedRun, Signal
from cuprum._engine.system import (
    CannotStart,
    CannotWrite,
    ProcessTree,
    Query,
    SearchResult,
    Snapshot,
)
from cuprum._host import event_loops, native, shutdown
from cuprum._host.callbacks import Callback, do_nothing, never
from cuprum._host.system_errors import is_system_error, suppress_system_errors
from cuprum._host.threads import in_main_thread, new_thread, try_in_raw_thread
from cuprum._io.delivery import FULL_SINK_RETRY, Delivery, Progress
from cuprum._io.input import Feeder
from cuprum._options.destinations import status_behind
from cuprum._remote.planning import remote_stage_makers
from cuprum._results import failures
from cuprum._results.result import Result
from cuprum._run import observers
from cuprum._run.atomic_files import AtomicFiles
from cuprum._run.call import Call
from cuprum._run.planning import PlannedRun, label_of
from cuprum._run.recording import record
from cuprum._run.tracing import trace_line
from cuprum._run.waiting import Steps, drive
from cuprum._system.engines import current_engine, supervisor_threads

active_runs: "set[Run]" = set()
"""Those on real processes that have begun and have no result yet."""


class Phase(Enum):
    """Where a run is, on the caller's side. The top of this file says what each means."""

    PLANNED = auto()
    LAUNCHING = auto()
    SUPERVISED = auto()
    COMMITTING = auto()
    CONCLUDING = auto()
    CONCLUDED = auto()


def _never(result: Result) -> bool:
    return False


class Run(Call):
    """One run, for every entry point. Any thread may ask something of it, or wait for it."""

    def __init__(
        self,
        planned: PlannedRun,
        *,
        on_event_loop: bool = False,
        in_main_block: bool = False,
        earlier: tuple[Result, ...] = (),
        listeners: list[Callback] | None = None,
        will_retry: Callable[[Result], bool] = _never,
    ) -> None:
        """``in_main_block`` says that a ``with`` block of the main thread owns it."""
        self._will_retry = will_retry
        self.engine = current_engine()
        self.planned = planned
        self.plan, self.secrets = planned.plan, planned.secrets
        self.settings = settings = planned.request.settings
        self.label = label_of(settings, self.secrets)
        self.codec = settings.encoding, settings.errors
        self._earlier = earlier
        self.on_event_loop = on_event_loop
        self.phase = Phase.PLANNED
        self.started_at = self.engine.now()
        self._start_time = native.time.time()
        self.listeners = [] if listeners is None else listeners
        state = self._first_state()
        remote_stages = remote_stage_makers(self.plan, state.timeout and state.timeout.expires_at)
        launch = Launch(self.plan, planned.functions, remote_stages)
        self.shared = SharedRun(launch, state, self.listeners)
        self.requests: list[Request] = []
        """All that has been asked of it. The verdict reads those that came too late to matter."""
        self._atomic_files = None
        if self.plan.policy.atomic_outputs:
            self._atomic_files = AtomicFiles(planned, self.shared, self._fail)
        self.callback_thread: int | None = None
        """The one thread that may run the user's code. If None, whichever is waiting does."""
        self.is_waited_for = False
        self.is_error_seen = False
        """Whether the caller has had its outcome, so that leaving a block need not raise it."""
        self.is_input_ended = False
        self._is_input_abandoned = False
        self._pid = os.getpid()
        self._loop: Loop | None = None
        self._in_main_block = in_main_block
        self._host_signal: tuple[int, Request] | None = None
        """The signal that the host got under ``handle_signals``, and what it asks of this run."""
        self._earlier_ctrl_cs = event_loops.ctrl_c_count() if on_event_loop else 0
        self._user_error: BaseException | None = None
        self._is_in_user_code = False
        self._results: list[Result] = []
        self._observers = settings.scope.observers
        self._delivery: Delivery | None = None
        shared_output, log = planned.request.shared_output, planned.request.log
        has_sinks = any(planned.writers) or planned.spooled or log
        if has_sinks or settings.echo or settings.on_line or self._is_traced:
            self._delivery = Delivery(
                self, settings, planned.writers, planned.spooled, shared_output, log
            )
        self.feeder: Feeder | None = None
        """What draws an ``input`` iterable. It is None here if a thread or a task does that."""
        if self.plan.policy.fed:
            self._set_up_input()

    @property
    def _is_traced(self) -> bool:
        return bool(self.settings.trace or self.settings.dry_run)

    def _first_state(self) -> State:
        settings, now, budget = self.settings, self.started_at, self.planned.request.budget
        length, window = settings.timeout, settings.idle_timeout
        timeout = None if length is None else Deadline(Clock.TIMEOUT, length, now + length)
        idle = None if window is None else watch_from(window, settings.idle_on == "work", now)
        return initial(self.plan.policy, timeout, idle, budget._deadline() if budget else None)

    @property
    def takes_sends(self) -> bool:
        """Whether its input is the caller's to write: by ``stdin=PIPE``, or to a live terminal."""
        is_asked = self.settings.stdin is not None or self.planned.request.live
        return self.plan.policy.fed and is_asked and self.settings.input is None

    def _set_up_input(self) -> None:
        source = self.settings.input
        if isinstance(source, bytes):
            self.shared.queue_input(source)
            self.end_input()
        elif source is not None:
            feeder = Feeder(
                self.shared, self.settings, self.secrets, self.engine, self.calling_user_code
            )
            self.async_feeder, self.feeder = (feeder, None) if feeder.is_async else (None, feeder)
        elif not self.takes_sends:  # A pseudo-terminal that nobody will type into.
            self.end_input()

    # Starting

    def begin(self) -> None:
        if self._delivery is not None and self._is_traced:
            self._delivery.trace(trace_line(self.planned))
        if self.engine.threaded:
            active_runs.add(self)
        # We have joined ``active_runs`` first, so either the signal's handler sees this run, or we
        # see its signal.
        if (number := shutdown.signal_for_this_thread()) is not None:
            self._host_signal = number, events.Cancelled(self.engine.now())
            self._end(self._host_signal[1])
            return
        state, _ = step(self.shared.state, events.Begun(self.started_at))
        if state.phase is RunPhase.FINISHED:  # It had no time to begin with.
            self._end_unstarted(state)
        elif self._register(state):
            self._advance_launch()

    def _register(self, state: State) -> bool:
        """Hand it to a supervisor before anything is spawned, so its deadline needs nothing new."""
        try:
            if sys.is_finalizing():  # A supervisor may look alive, but it never gets another turn.
                raise RuntimeError("cannot run a command while the interpreter is shutting down")
            while True:
                self._loop = loop = self.engine.loop_for_new_run()
                executor = Executor(loop, self.shared, state)
                if self.engine.admit(loop, executor):
                    break
                self._unregister()  # That supervisor was just retiring.
        except (OSError, RuntimeError) as error:  # There is no descriptor or thread to be had.
            self.shared.launch.error = error
            self._end_unstarted(step(state, events.SpawnFailed(self.engine.now(), 0))[0])
            return False
        self.shared.wake_supervisor = executor.wake
        self.phase = Phase.LAUNCHING
        if (budget := self.planned.request.budget) is not None:
            budget._listeners().add(self._follow_budget)
            self._follow_budget()
        self.shared.launch.begin(loop.system)
        if len(self.plan.stages) > 1:  # If one spawn is slow, the deadline has to prevent the next.
            self.shared.send(News.STAGE_SPAWNED)
        return True

    def _unregister(self) -> None:
        if (loop := self._loop) is not None:
            loop.runs -= {each for each in loop.runs.copy() if each.shared is self.shared}
            # A supervisor sleeps with no timeout while any run is registered. If ours was the
            # last, it has to be woken or it would never retire.
            loop.system.wake()

    def _end_unstarted(self, state: State) -> None:
        self._unregister()
        self.shared.finish(state, self.engine.now())
        if self._atomic_files is not None:
            self._atomic_files.start_writing(may_use_a_thread=False)
        self.phase = Phase.SUPERVISED

    def _advance_launch(self) -> int | None:
        """When to call again, if it has to wait for a FIFO or a busy program."""
        while (wait := self.shared.launch.advance()) is not None:
            self.shared.send(News.STAGE_SPAWNED)
            if wait:
                return self.engine.now() + wait
        self._end_launch()
        error = self._foreign_error
        if error is not None and len(self.shared.launch.children) == len(self.plan.stages):
            # A signal handler raised just after the last spawn, so the supervisor sees no failure.
            self._fail(error)
        return None

    def _end_launch(self) -> None:
        self.shared.launch.end()
        self.shared.send(News.LAUNCH_ENDED)
        if self._atomic_files is not None:
            self._atomic_files.start_writing(may_use_a_thread=self.engine.threaded)
        self.phase = Phase.SUPERVISED

    def _follow_budget(self) -> None:
        """One thread may pause the budget while another resumes it. Each looks again after it has
        sent its news, so the last message is never an outdated one."""
        budget = self.planned.request.budget
        assert budget is not None
        while not self.is_inherited:
            limit = budget._deadline()
            self.shared.send(events.BudgetMoved(self.engine.now(), limit))
            if budget._deadline() == limit:
                return

    # Waiting

    def poll(self) -> int | None:
        if self.phase is Phase.CONCLUDED:
            return None
        self.refuse_if_inherited()
        again = self._advance_launch() if self.phase is Phase.LAUNCHING else None
        if self.callback_thread not in (None, threading.get_ident()):
            return again
        if self.phase in (Phase.LAUNCHING, Phase.SUPERVISED):
            # We read this first, since nothing more is queued for us once it is set.
            is_done = self.shared.done
            if self._delivery is not None or self.feeder is not None or self.shared.notices:
                again = soonest(again, self._serve_user_code())
            is_written = self._atomic_files is None or self._atomic_files.is_written()
            if is_done and is_written and again is None:
                if self._delivery is not None and self._delivery.is_spool_waiting:
                    self._delivery.end_attempt(is_last=not self._will_retry(self._record()))
                    return self.engine.now()
                self._begin_commit()
        if self.phase is Phase.CONCLUDING:
            self._conclude()
        return again

    def until(self, condition: Callable[[], object], deadline: int | None = None) -> Steps[bool]:
        """Whether the condition came about before the run's result and the deadline."""
        self.is_waited_for = True
        while True:
            again = self.poll()
            is_over = self.result is not None
            if condition():
                return True
            if is_over or (deadline is not None and self.engine.now() >= deadline):
                return False
            if self._loop is not None and native.thread.get_ident() in self._loop.threads:
                raise RuntimeError("a finalizer cannot wait for a run on that run's own supervisor")
            yield soonest(again, deadline)

    def until_result(self, deadline: int | None = None) -> Steps[Result | None]:
        yield from self.until(never, deadline)
        return self.result

    def until_spawned(self) -> Steps[None]:
        """Begin, and raise if it cannot start. No callback runs yet, since one may want the
        ``Process``, which the caller has still to get."""
        self.begin()
        while self.shared.state.stages[-1].pid is None and not self.shared.done:
            yield self._advance_launch() if self.phase is Phase.LAUNCHING else None
        if self.shared.state.stages[-1].pid is None:
            yield from self.until_result()
        state = self.shared.state
        if (
            state.stages[0].pid is None
            or state.cause is Outcome.SPAWN_FAILED
            or self._foreign_error
        ):
            yield from self.until_result()
            self.checked_result()

    def deadline(self, timeout: int | None) -> int | None:
        return None if timeout is None else self.engine.now() + timeout

    @property
    def needs_a_callback_thread(self) -> bool:
        """Whether there is anything to do for it while nobody waits."""
        return bool(self._delivery) or self.plan.observed or self._atomic_files is not None

    # The user's code

    @contextmanager
    def calling_user_code(
        self, on_error: Callback = do_nothing, passing: tuple[type[BaseException], ...] = ()
    ) -> Iterator[None]:
        """What a sink, a callback or an iterable raises stops the run, and is raised at its end.

        It cannot simply be left to rise, since this may be a thread or a task of our own. But where
        the caller itself is waiting, Ctrl-C and the host's signals are interruptions like any
        other. So are the exceptions in ``passing``.
        """
        try:
            yield
        except passing:
            raise
        except BaseException as error:
            is_host_exit = isinstance(error, SystemExit) and self._host_signal is not None
            is_caller_waiting = self.callback_thread is None and in_main_thread()
            if is_caller_waiting and (isinstance(error, KeyboardInterrupt) or is_host_exit):
                raise
            self._fail(error)
            on_error()

    def _serve_user_code(self) -> int | None:
        if self._is_in_user_code:  # A callback is waiting on its own process.
            return None
        wait = None
        try:
            self._is_in_user_code = True
            self._publish_notices()
            if self._delivery is not None:
                with self.calling_user_code(self._give_up_delivery):
                    wait = self._deliver(self._delivery)
            if self.feeder is not None and self.feeder.step():
                wait = 0
        finally:
            self._is_in_user_code = False
        return None if wait is None else self.engine.now() + wait

    def _publish_notices(self) -> None:
        while self.shared.notices:
            with self.calling_user_code():
                observers.publish_notice(self, self.shared.notices.popleft(), self._observers)

    def _deliver(self, delivery: Delivery) -> int | None:
        """How soon to call again."""
        now = self.engine.now()
        request = requests.for_undelivered_output(now, self.requests, False)
        if request is None:
            progress = delivery.step()
            if progress is Progress.DONE:
                return None
            if progress is Progress.MORE:
                return 0
            if progress is Progress.LINE_TOO_LONG:
                request = requests.for_too_much_output(now)
            elif not (
                request := requests.for_undelivered_output(now, self.requests, self.shared.done)
            ):
                return FULL_SINK_RETRY
        self.tell(request)
        self._give_up_delivery()
        return 0

    def _fail(self, error: BaseException) -> None:
        self._user_error = self._user_error or error
        self.tell(requests.for_error(self.engine.now()))

    def _give_up_delivery(self) -> None:
        delivery, self._delivery = self._delivery, None
        if delivery is not None:
            delivery.close()

    # Asking something of it

    def tell(self, request: Request) -> None:
        self.requests.append(request)
        if not self.is_inherited:
            self.shared.send(request)

    def end_input(self) -> None:
        if not self._is_input_abandoned:
            self.is_input_ended = True
            self.shared.send(News.INPUT_ENDED)

    def abandon_input(self) -> None:
        """Its input will never be whole, so stop it without letting it see an end."""
        self._is_input_abandoned = True
        self.tell(events.Stopped(self.engine.now(), StopReason.INPUT_ABANDONED))

    def send_signal(self, number: int, *, whole_group: bool) -> None:
        self.shared.send(Signal(number, whole_group))

    def stop(self) -> None:
        self.tell(events.Stopped(self.engine.now()))

    def time_out(self) -> None:
        """End it as if its timeout had just run out. It must have no budget, whose place this
        deadline takes."""
        now = self.engine.now()
        deadline = Deadline(Clock.TIMEOUT, now - self.started_at, now)
        self.shared.send(events.BudgetMoved(now, deadline))

    def interrupt(self, interruption: BaseException) -> None:
        self._end(requests.for_interruption(self.engine.now(), self._classify(interruption)))

    def leave(self, error: BaseException | None = None) -> None:
        """Its owner has no more use for it. ``error`` is what ended the owner's block, if any."""
        now = self.engine.now()
        if error is None:
            self._end(events.Stopped(now))
        else:
            self._end(requests.for_exception_in_block(now, self._classify(error)))

    def end_block(self, *, is_failed: bool = False, is_read_as_file: bool = False) -> None:
        """The block that owns it has ended. If it ``is_failed``, the run is simply stopped."""
        now = self.engine.now()
        request = requests.for_end_of_block(now, self.input_progress, is_read_as_file)
        if is_failed:
            request = requests.for_exception_in_block(now, Interruption.ORDINARY)
        if request is not None:
            self._end(request)

    def on_host_signal(
        self, number: int, *, is_first: bool, has_had_it: bool, forward: bool
    ) -> None:
        """``forward`` sends the tree that signal, even if the run has its own ``stop_signal``."""
        names_its_own = self.settings.is_set("stop_signal") and not forward
        request = requests.for_host_signal(self.engine.now(), number, names_its_own, has_had_it)
        self._host_signal = self._host_signal or (number, request)
        for _ in range(requests.cancellations_for_host_signal(is_first, self._in_main_block)):
            self.tell(request)

    def _end(self, request: Request) -> None:
        if self.phase is Phase.CONCLUDED or self.is_inherited:
            return
        if self._host_signal is not None:
            # The exception is only the echo of that signal, and must not count as a second one.
            request = self._host_signal[1]
        if self._host_signal is None or not self.is_ending_for_the_host:
            self.tell(request)
        if self.phase is Phase.PLANNED:
            self._end_unstarted(step(self._first_state(), request)[0])
        elif self.phase is Phase.LAUNCHING:
            self._end_launch()

    def _classify(self, error: BaseException) -> Interruption:
        if isinstance(error, Exception | GeneratorExit | SystemExit):
            return Interruption.ORDINARY
        pressed = self.on_event_loop and event_loops.ctrl_c_count() > self._earlier_ctrl_cs
        if not pressed and not isinstance(error, KeyboardInterrupt):
            return Interruption.CANCELLATION
        typed = self.shares_our_group() and shutdown.owns_the_keyboard()
        return Interruption.TYPED_CTRL_C if typed else Interruption.CTRL_C

    @property
    def input_progress(self) -> InputProgress:
        stdin = self.planned.routes.stdin
        if stdin is None and self.takes_sends:
            return InputProgress.CLOSED if self.is_input_ended else InputProgress.OPEN
        is_named = isinstance(stdin, FilePlan) or (stdin and stdin.route is Route.DESCRIPTOR)
        status = status_behind(stdin) if is_named else None
        is_file = status is not None and stat.S_ISREG(status.st_mode)
        is_given = is_file or self.settings.input is not None
        return InputProgress.GIVEN if is_given else InputProgress.NONE

    def until_stopped(self) -> Steps[None]:
        """After a second interruption this waits for the tree alone, and may leave no result."""
        if self.is_inherited:
            return
        yield from self.until(lambda: self.shared.done and requests.is_impatient(self.requests))
        if self.result is None:  # A callback or a commit is stuck in another thread.
            if self._atomic_files is not None and self.commit is Commit.NOT_TRIED:
                self._atomic_files.commit = Commit.UNFINISHED  # They are about to be thrown away.
            if self.phase is not Phase.COMMITTING:
                self._close_files()
            self.conclude_later()

    def until_left(self, error: BaseException | None) -> Steps[None]:
        """The wait that follows ``leave``. A finalizer may have left the block, and then it may be
        on the supervisor's thread, or in a coroutine that is closing. Neither can wait."""
        is_closing = self.on_event_loop and isinstance(error, GeneratorExit)
        on_supervisor = native.thread.get_ident() in supervisor_threads()
        if on_supervisor or (is_closing and not event_loops.in_task()):
            self.conclude_later()
        else:
            yield from self.until_stopped()

    def conclude_later(self) -> None:
        """For a run that nobody may ever wait for. It costs a thread only at the end."""

        def conclude() -> None:
            if self.on_event_loop:  # Its task may never run again.
                self.callback_thread = threading.get_ident()
            drive(self, self.until_result())

        unstarted = [new_thread("cuprum-conclusion", conclude)]

        def start_when_done() -> None:
            # With no thread to be had, it is left to the next wait, or to the interpreter's exit.
            with suppress(IndexError, RuntimeError):
                if self.shared.done and self.result is None:
                    # This may be the supervisor, and starting an ordinary thread takes locks. So a
                    # raw thread starts it for us.
                    native.thread.start_new_thread(unstarted.pop().start, ())

        def poll_in_simulation(loop: Loop) -> None:
            if (again := self.poll()) is not None:
                loop.call_at(again + 1, partial(poll_in_simulation, loop))

        listener: Callback = start_when_done
        if not self.engine.threaded:
            loop = self.engine.loop_for_new_run()
            listener = partial(loop.post, partial(poll_in_simulation, loop))
        if not self.is_inherited:
            self.listeners.append(listener)
            listener()

    # Concluding

    @property
    def commit(self) -> Commit:
        return Commit.NOT_TRIED if self._atomic_files is None else self._atomic_files.commit

    def _begin_commit(self) -> None:
        if self.shared.crashed:
            self.requests.append(requests.for_error(self.engine.now()))
        files = self._atomic_files
        if files is None or not commits_files(verdict(self.state, self.requests, 0, self.commit)):
            self.phase = Phase.CONCLUDING
            return
        files.commit = Commit.UNFINISHED
        try:
            self.phase = Phase.COMMITTING
            commit = partial(self._commit, files)
            if not (self.on_event_loop and self.engine.threaded and try_in_raw_thread(commit)):
                commit()
        except BaseException:
            self.phase = Phase.CONCLUDING
            raise

    def _commit(self, files: AtomicFiles) -> None:
        """An fsync can take seconds, so for an event loop this runs in a thread."""
        try:
            files.put_in_place()
        finally:
            if self.phase is Phase.COMMITTING:
                self.phase = Phase.CONCLUDING
            self.shared.notify()

    def _close_files(self) -> None:
        for file in self.shared.launch.files:
            file.close()

    def _record(self, amend: Callable[[Result, bytes], Result] | None = None) -> Result:
        judge = partial(verdict, self.state, self.requests, commit=self.commit)
        result = record(
            self.planned, self.shared, judge, self.started_at, self._start_time, self._earlier
        )
        if amend is not None:
            remote_stages = self.shared.launch.remote_stages.values()
            result = amend(result, b"".join(each.saved for each in remote_stages))
        if not result.ok and (error := self._error_of(result, check=True)) is not None:
            # The error is made from the result, so it can only be added now. Nobody has seen it.
            vars(result)["_error"] = failures.record_of(self, result, error)
        return result

    def _conclude(self) -> None:
        self._close_files()
        if (budget := self.planned.request.budget) is not None:
            budget._listeners().discard(self._follow_budget)
        # Two threads that wait, or a signal handler, may get here at once. The first result stands.
        mine = self._record(self.planned.request.amend)
        self._results.append(mine)
        if self._results[0] is mine and (self.plan.observed or observers.logs_warnings()):
            self._publish_notices()  # Some are left if a callback has waited for its own process.
            with self.calling_user_code():
                observers.publish_result(self, mine, self._observers)
        # They refer back to us, and a cycle would keep the output until a collection.
        self._delivery = self.feeder = self.async_feeder = self._atomic_files = None
        self._will_retry = _never
        active_runs.discard(self)
        self.result = self._results[0]
        self.phase = Phase.CONCLUDED
        self.shared.notify()

    # What came of it

    def error(self) -> BaseException | None:
        assert self.result is not None
        return self._error_of(self.result, self.settings.check)

    def _error_of(self, result: Result, check: bool) -> BaseException | None:
        if isinstance(self._user_error, CannotWrite):
            return failures.write_failed(self, result, self._user_error)
        if (error := self._user_error or self._foreign_error) is not None:
            return error
        if self.shared.crashed:
            return self.shared.fault
        if self._host_signal is not None and result.outcome is Outcome.CANCELLED:
            return failures.interrupted(self, result, self._host_signal[0])
        wanted = raises(result.outcome, self.shared.state, check)
        return failures.error_for(self, result) if wanted else None

    def checked_result(self) -> Result:
        self.is_error_seen = True
        return super().checked_result()

    @property
    def _foreign_error(self) -> Exception | None:
        """What a launch met that was no refusal by the system, such as a handler's exception."""
        error = self.shared.launch.error
        return (
            None
            if error is None or is_system_error(error) or isinstance(error, CannotStart)
            else error
        )

    @property
    def has_user_error(self) -> bool:
        return self._user_error is not None

    @property
    def state(self) -> State:
        """The reducer's, as the supervisor last published it."""
        return self.shared.state

    @property
    def fired(self) -> Deadline | None:
        return self.shared.state.fired

    @property
    def spawn_error(self) -> Exception | None:
        return self.shared.launch.error

    @property
    def has_spawned(self) -> bool:
        return self.shared.state.stages[-1].pid is not None

    @property
    def holds_descriptors(self) -> bool:
        return self.result is None

    @property
    def is_ending_for_the_host(self) -> bool:
        """Whether a signal to the host has been passed on to it."""
        return self._host_signal is not None and any(
            r is self._host_signal[1] for r in self.requests
        )

    # Its processes

    @property
    def is_inherited(self) -> bool:
        """Whether we are a forked child, which must not touch its parent's run."""
        return os.getpid() != self._pid

    def refuse_if_inherited(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("this run belongs to the process that we were forked from")

    @property
    def loop(self) -> Loop:
        """Its supervisor's. A run has one if anything was spawned."""
        assert self._loop is not None
        return self._loop

    @property
    def tree(self) -> ProcessTree | None:
        return self.shared.launch.tree

    def search(self, look: Snapshot | None = None) -> SearchResult:
        """Find its live processes, on this thread."""
        if self.tree is None:
            return SearchResult(())
        return self.loop.system.search([Query(self.tree, CleanupScope.EVERYTHING, look=look)])[0]

    def shares_our_group(self) -> bool:
        """Whether the keyboard's signals reach it. A standard call's child may have moved away."""
        tree = self.tree
        if sys.platform != "win32" and self.plan.stages[0].standard and tree and tree.children:
            with suppress_system_errors():
                return os.getpgid(tree.children[0].pid) == os.getpgrp()
        return self.plan.terminal
