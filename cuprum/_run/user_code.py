"""Calls the user's code for a run: its sinks, ``on_line``, observers and ``input`` iterable."""

from collections.abc import Iterator
from contextlib import contextmanager

from cuprum._core import requests
from cuprum._engine.shared import SharedRun
from cuprum._host.threads import Callback, do_nothing, in_main_thread
from cuprum._io.delivery import FULL_SINK_RETRY, UNFINISHED_LINE_RETRY, Delivery, Progress
from cuprum._io.input import Feeder
from cuprum._results.messages import RunView
from cuprum._results.result import Result
from cuprum._run import observers
from cuprum._run.planning import PlannedRun
from cuprum._run.stopping import StopRequests
from cuprum._run.tracing import trace_line


class UserCode:
    """Calls the user's code for one run, from one thread at a time, and never on the supervisor."""

    def __init__(
        self,
        planned: PlannedRun,
        shared: SharedRun,
        view: RunView,
        stop_requests: StopRequests,
        on_event_loop: bool = False,
    ) -> None:
        self.is_awaiting = False
        """True while a task of ours is in the user's async code, so the run must not conclude."""
        self.thread: int | None = None
        """The only thread that may call the user's code. If None, any waiting thread may."""
        self.error: BaseException | None = None
        """The first exception from the user's code, or from our writing to the user's files."""
        self._planned, self._shared, self._view = planned, shared, view
        self._stop_requests = stop_requests
        self._is_serving = False
        request, settings = planned.request, planned.request.settings
        self._observers = settings.scope.observers
        self._is_traced = settings.trace or settings.dry_run
        self._delivery: Delivery | None = None
        has_sinks = any(planned.writers) or planned.spooled or request.log
        if has_sinks or settings.echo or settings.on_line or self._is_traced:
            sinks = planned.writers, planned.spooled, request.shared_output, request.log
            self._delivery = Delivery(shared, view, settings, *sinks)
        self.feeder: Feeder | None = None
        """What reads an ordinary ``input`` iterable. To read that elsewhere, set this to None."""
        self.async_feeder: Feeder | None = None
        if shared.plan.policy.fed and not isinstance(settings.input, bytes | None):
            feeder = Feeder(shared, settings, planned.secrets, stop_requests.engine, self._guard)
            self.async_feeder, self.feeder = (feeder, None) if feeder.is_async else (None, feeder)

    @property
    def is_needed_unattended(self) -> bool:
        """Whether there is anything to do for the run even while nobody waits for it."""
        plan = self._shared.plan
        return bool(self._delivery or plan.observed or plan.policy.atomic_outputs)

    @property
    def is_spool_waiting(self) -> bool:
        """Whether output is being held back until we know if this attempt is the last."""
        return self._delivery is not None and self._delivery.is_spool_waiting

    def end_attempt(self, *, is_last: bool) -> None:
        """Have the held-back output delivered if this attempt ``is_last``, or else dropped."""
        if self._delivery is not None:
            self._delivery.end_attempt(is_last=is_last)

    def trace(self) -> None:
        if self._delivery is not None and self._is_traced:
            self._delivery.trace(trace_line(self._planned))

    def fail(self, error: BaseException) -> None:
        """Stop the run, and have it raise this at its end."""
        self.error = self.error or error
        self._stop_requests.tell(requests.for_error(self._stop_requests.engine.now()))

    def serve(self) -> int | None:
        """Make the calls that are due. Return when to come back, if there is more to do."""
        if self._delivery is None and self.feeder is None and not self._shared.process_events:
            return None
        if self._is_serving:  # A callback is waiting on its own process.
            return None
        wait = None
        try:
            self._is_serving = True
            self._publish_process_events()
            if self._delivery is not None:
                with self._guard(self._give_up_delivery):
                    wait = self._deliver(self._delivery)
            if self.feeder is not None and self.feeder.step():
                wait = 0
        finally:
            self._is_serving = False
        return None if wait is None else self._stop_requests.engine.now() + wait

    def finish(self, result: Result | None) -> None:
        """Tell the observers of the result, and let go of the user's sinks and input.

        ``result`` is None if another thread has won the race to conclude, and tells the observers.
        """
        if result is not None and (self._shared.plan.observed or observers.logs_warnings()):
            # Some are left if a callback has waited for its own process.
            self._publish_process_events()
            with self._guard():
                observers.publish_result(self._view, result, self._observers)
        # A feeder refers back to us, and a cycle would keep the output until a collection.
        self._delivery = self.feeder = self.async_feeder = None

    @contextmanager
    def _guard(
        self, on_error: Callback = do_nothing, passing: tuple[type[BaseException], ...] = ()
    ) -> Iterator[None]:
        """Catch what the user's code raises, stop the run, and have the run raise it at its end.

        The exception cannot simply propagate, since this may be a thread or a task of our own. But
        where the caller itself is waiting, Ctrl-C and the exit that ``handle_signals`` raises are
        interruptions like any other, and pass through. So do the exceptions in ``passing``.
        """
        try:
            yield
        except passing:
            raise
        except BaseException as error:
            if self._is_interruption(error):
                raise
            self.fail(error)
            on_error()

    def _is_interruption(self, error: BaseException) -> bool:
        has_signal = self._stop_requests.program_signal is not None
        is_exit = isinstance(error, KeyboardInterrupt) or (
            isinstance(error, SystemExit) and has_signal
        )
        return is_exit and self.thread is None and in_main_thread()

    def _publish_process_events(self) -> None:
        while self._shared.process_events:
            with self._guard():
                notice = self._shared.process_events.popleft()
                observers.publish_process_event(self._view, notice, self._observers)

    def _deliver(self, delivery: Delivery) -> int | None:
        """Pass some output on. Return how soon to call again, or None if nothing is waiting."""
        now, made = self._stop_requests.engine.now(), self._stop_requests.made
        request = requests.for_undelivered_output(now, made, False)
        if request is None:
            try:
                progress = delivery.step()
            except BaseException as error:
                # Only the verdict hears of this. The interruption itself is about to stop the
                # processes, and has to be the first to do so, since it chooses their signal.
                if self._is_interruption(error):
                    self._stop_requests.made.append(requests.for_interrupted_delivery(now))
                raise
            if progress is Progress.DONE:
                return None
            if progress is Progress.MORE:
                return 0
            if progress is Progress.UNFINISHED_LINE:
                return UNFINISHED_LINE_RETRY
            if progress is Progress.LINE_TOO_LONG:
                request = requests.for_too_much_output(now)
            elif not (request := requests.for_undelivered_output(now, made, self._shared.done)):
                return FULL_SINK_RETRY
        self._stop_requests.tell(request)
        self._give_up_delivery()
        return 0

    def _give_up_delivery(self) -> None:
        delivery, self._delivery = self._delivery, None
        if delivery is not None:
            delivery.close()
