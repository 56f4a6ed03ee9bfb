"""The caller's side of one run: all that runs user code, from submission to the result."""

import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cuprum._command.command import Command
from cuprum._core import requests
from cuprum._core.requests import Interruption
from cuprum._core.state import Outcome
from cuprum._core.timeouts import soonest
from cuprum._core.verdict import loses_output, raises
from cuprum._engine.handover import Handover
from cuprum._engine.plan import FilePlan, Route
from cuprum._host import native, shutdown
from cuprum._host.event_loops import ctrl_c_count
from cuprum._host.interrupts import is_interruption
from cuprum._host.threads import new_thread
from cuprum._io import input
from cuprum._io.delivery import Delivery, Progress
from cuprum._options.budget import Budget
from cuprum._options.destinations import is_for_watching, status_behind
from cuprum._options.routing import Routes
from cuprum._options.scope import current_scope
from cuprum._options.settings import Settings
from cuprum._results.failures import error_for, interrupted, stopped_too_soon
from cuprum._results.result import Result
from cuprum._run.commit import Commit
from cuprum._run.finish import record
from cuprum._run.observers import Observers
from cuprum._run.prepare import prepare
from cuprum._run.tracing import trace_line
from cuprum._run.waiting import Steps, drive
from cuprum._system.engines import current_engine

_FULL_SINK_RETRY = 2_000_000


class RunHandle:
    """One run, for every entry point.

    Sinks, callbacks and observers all run in one thread, the run's *home*, which also commits its
    files. That is whoever waits, unless ``home`` names a thread. An exception may cut ``poll``
    short at any point, and the next call goes on from there.
    """

    def __init__(
        self,
        commands: tuple[Command, ...],
        settings: Settings,
        routes: Routes,
        budget: Budget | None,
        *,
        live: bool = False,
        on_event_loop: bool = False,
        earlier: tuple[Result, ...] = (),
    ) -> None:
        self.engine = current_engine()
        self.settings = settings
        self._trace = (
            trace_line(commands, settings, routes) if settings.trace or settings.dry_run else ""
        )
        self._earlier = earlier
        self.run = prepare(
            commands, settings, routes, budget, live, self.engine.now(), bool(earlier)
        )
        self.listeners = self.run.listeners
        self.handover = handover = Handover(self.engine, self.run)
        self.result: Result | None = None
        self.home: int | None = None
        self.is_on_event_loop = on_event_loop
        self.is_waited_for = False
        self._routes = routes
        self.delivery = Delivery(handover, settings)
        self.feeder: input.Feeder | None = None
        if isinstance(settings.input, bytes):
            input.put(handover, settings.input)
        if settings.input is not None and not isinstance(settings.input, bytes):
            self.feeder = input.Feeder(handover, settings)
        elif settings.input is not None or settings.stdin is None:
            input.end(handover)
        self._followers = set() if budget is None else budget._followers()
        self._observers = Observers(self.run, current_scope.get().observers)
        self._commit = Commit(handover, in_thread=on_event_loop and self.engine.threaded)
        self._recorded: dict[str, Result] = {}
        self._in_user_code = False
        self._earlier_ctrl_cs = ctrl_c_count() if on_event_loop else 0

    @property
    def needs_a_home(self) -> bool:
        """Whether there is anything to do for it while nobody waits."""
        plan = self.run.plan
        return bool(self.delivery) or plan.observed or any(file.atomic for file in plan.files)

    def submit(self) -> None:
        self.delivery.trace(self._trace)
        self._followers.add(self.handover.notify)
        self.handover.submit()

    # Waiting

    def whole_run(self) -> Steps[None]:
        self.submit()
        yield from self.until(bool)

    def conclusion(self) -> Steps[None]:
        """The end of a run whose caller may have been interrupted, and then may get no result."""
        run = self.run
        yield from self.until(lambda: run.done and requests.is_impatient(run.requests))
        if self.result is None:  # A callback or a commit is stuck in another thread.
            self._commit.abandon()
            self.conclude_later()

    def until(self, condition: Callable[[], object], deadline: int | None = None) -> Steps[bool]:
        """Whether the condition came about before the run's result and the deadline."""
        self.is_waited_for = True
        while True:
            again = self.poll()
            over = self.result is not None
            if condition():
                return True
            if over or (deadline is not None and self.engine.now() >= deadline):
                return False
            if self.handover.is_on_own_thread:
                raise RuntimeError("a finalizer cannot wait for a run on that run's own supervisor")
            yield soonest(again, deadline)

    def error(self) -> BaseException | None:
        """What the finished run should raise."""
        result = self.result
        assert result is not None
        if self.handover.user_error is not None:
            return self.handover.user_error
        if self.run.crashed:
            return self.run.fault
        if self.run.host_signal is not None and result.outcome is Outcome.CANCELLED:
            return interrupted(self.run, result, self.run.host_signal)
        # ``check`` is about exit codes, and a function has none.
        check = self.settings.check or result.failed_stage in self.run.launch.functions
        wanted = raises(result.outcome, result.failed_stage, check)
        return error_for(self.run, result) if wanted else None

    def checked_result(self) -> Result:
        if (error := self.error()) is not None:
            raise error
        assert self.result is not None
        return self.result

    # Ending it

    def interrupt(self, interruption: BaseException) -> None:
        self._end(requests.for_interruption(self.engine.now(), self._classify(interruption)))

    def leave(self, error: BaseException | None, is_clean: bool = False) -> None:
        """The caller has no more use for it. ``is_clean`` says that its block came to its end."""
        why = Interruption.END_OF_BLOCK if is_clean else self._classify(error)
        self._end(requests.for_leaving(self.engine.now(), why, self._has_all_its_input()))

    def _has_all_its_input(self) -> bool:
        stdin = self._routes.stdin
        if stdin is None:
            was_closed = self.settings.stdin is not None and self.run.feed.ended
            return was_closed or self.settings.input is not None
        is_given = isinstance(stdin, FilePlan) or stdin.route is Route.DESCRIPTOR
        status = status_behind(stdin) if is_given else None
        return status is not None and stat.S_ISREG(status.st_mode)

    def lost_output(self) -> BaseException | None:
        """What a block that came to its end should raise, if stopping the run has cost data."""
        assert self.result is not None
        has_atomic = any(file.atomic for file in self.run.plan.files)
        writes_data = not all(map(is_for_watching, self._routes.stdout.destinations))
        is_lost = loses_output(self.result.outcome, self.run.requests, has_atomic, writes_data)
        return stopped_too_soon(self.run, self.result) if is_lost else None

    def _end(self, request: requests.Request) -> None:
        run = self.run
        if self.result is None and not self.handover.is_inherited:
            if run.host_signal is None:  # Else this is only the echo of that signal.
                run.host_signal, request = run.deferred or (None, request)
                self.handover.tell(request)
            self.handover.end_launch()

    def _classify(self, error: BaseException | None) -> Interruption:
        if error is None or isinstance(error, Exception | GeneratorExit | SystemExit):
            return Interruption.ORDINARY
        pressed = self.is_on_event_loop and ctrl_c_count() > self._earlier_ctrl_cs
        if not pressed and not isinstance(error, KeyboardInterrupt):
            return Interruption.CANCELLATION
        typed = self.run.shares_our_group() and shutdown.owns_the_keyboard()
        return Interruption.TYPED_CTRL_C if typed else Interruption.CTRL_C

    def conclude_later(self) -> None:
        """For a run that nobody may ever wait for. It costs a thread only at the end."""

        def conclude() -> None:
            if self.is_on_event_loop:
                self.home = threading.get_ident()
            drive(self, self.until(bool))

        unstarted = [new_thread("cuprum-conclusion", conclude)]

        def start() -> None:
            # With no thread to be had, it is left to the next wait, or to the interpreter's exit.
            with suppress(IndexError, RuntimeError):
                if self.run.done and self.result is None:
                    # By way of a raw thread, since starting an ordinary one takes locks, and
                    # this may be the supervisor.
                    native.thread.start_new_thread(unstarted.pop().start, ())

        def serve_in_simulation() -> None:
            if (again := self.poll()) is not None:
                loop.call_at(again + 1, serve_in_simulation)

        if self.handover.executor is not None and not self.handover.is_inherited:
            loop = self.handover.executor.loop
            listener = start if self.engine.threaded else partial(loop.post, serve_in_simulation)
            self.listeners.append(listener)
            listener()

    # The work

    def poll(self) -> int | None:
        """Do what is due, and say when to come back if nothing wakes us."""
        if self.result is not None:
            return None
        if self.handover.is_inherited:
            raise RuntimeError("this run belongs to the process that we were forked from")
        again = None if self.run.launch.over else self.handover.advance_launch()
        if self.home not in (None, threading.get_ident()):
            return again
        done = self.run.done  # Read first: nothing more is queued once it is set.
        if not self._in_user_code:  # A callback may wait on its own process.
            again = soonest(again, self._serve())
        if done and again is None:
            self._conclude()
        return again

    def _serve(self) -> int | None:
        try:
            self._in_user_code = True
            self._guarded(self._observers.publish_notices)
            wait = self._deliver() if self.delivery else None
            if self.feeder is not None and self.feeder.step():
                wait = 0
            # Not in a ``finally``, whose own first line an exception could skip.
            self._in_user_code = False
        except BaseException:
            self._in_user_code = False
            raise
        return None if wait is None else self.engine.now() + wait

    def _guarded(self, call: Callable[[], object]) -> None:
        try:
            call()
        except BaseException as error:
            if self._is_for_the_waiter(error):
                raise
            self.handover.fail(error)

    def _is_for_the_waiter(self, error: BaseException) -> bool:
        return self.home is None and is_interruption(error)

    def _deliver(self) -> int | None:
        now, asked = self.engine.now(), self.run.requests
        request = requests.for_undelivered_output(now, asked, False)
        try:
            progress = Progress.MORE if request else self.delivery.step()
        except BaseException as error:
            if self._is_for_the_waiter(error):
                raise
            self.handover.fail(error)
        else:
            if progress is Progress.DONE:
                return None
            if progress is Progress.LINE_TOO_LONG:
                request = requests.for_too_much_output(now)
            elif progress is Progress.STALLED:
                request = requests.for_undelivered_output(now, asked, self.run.done)
            if request is None:
                return _FULL_SINK_RETRY if progress is Progress.STALLED else 0
            self.handover.tell(request)
        self.delivery.close()
        return 0

    def _conclude(self) -> None:
        if self.run.crashed:
            self.run.requests.append(requests.for_error(self.engine.now()))
        if not self._commit.finish():
            return
        self._followers.discard(self.handover.notify)
        # Two waiters, or a signal handler, may get here at once. The first result stands.
        result = self._recorded.get("result") or self._recorded.setdefault(
            "result", record(self.run, self._earlier)
        )
        self._guarded(partial(self._observers.publish_result, result))
        self.result = result
        self.run.notify()
