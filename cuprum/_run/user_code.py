"""Calls the user's code for a run: its sinks, ``on_line``, observers and ``input`` iterable."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from io import IOBase
from threading import Thread
from typing import TYPE_CHECKING

from cuprum._core import async_sinks, requests
from cuprum._core.deadlines import earliest
from cuprum._host.threads import AsyncWakeup, Callback, do_nothing, in_main_thread, start_thread
from cuprum._io.delivery import FULL_SINK_RETRY, Delivery
from cuprum._io.input import Feeder, refuse_contested_body
from cuprum._io.lines import LineTooLong
from cuprum._options.checks import has_async, is_async, is_async_input
from cuprum._results.messages import RunView
from cuprum._results.result import Result
from cuprum._run import observers
from cuprum._run.planning import PlannedRun
from cuprum._run.stopping import StopRequests
from cuprum._run.tracing import trace_line

if TYPE_CHECKING:
    from cuprum._run.user_tasks import UserTasks

_NEEDS_ASYNC = "needs an async call, such as `await run` or `async with start`"
_BUDGET_CHECK = 100_000_000


class UserCode:
    """Calls the user's code for one run, from one thread at a time, and never on the supervisor."""

    def __init__(
        self, planned: PlannedRun, view: RunView, stop_requests: StopRequests, on_event_loop: bool
    ) -> None:
        self.is_awaiting = False
        """True while a task of ours is in the user's async code, so the run must not conclude."""
        self._on_event_loop = on_event_loop
        self._tasks: UserTasks | None = None
        self.thread: int | None = None
        """The only thread that may call the user's code. If None, any waiting thread may."""
        self.error: BaseException | None = None
        """The first exception from the user's code, or from our writing to the user's files."""
        self._planned, self._shared, self._view = planned, view.shared, view
        self._stop_requests = stop_requests
        self._is_serving = False
        request, settings = planned.request, planned.request.settings
        self._observers = settings.scope.observers
        self._is_traced = settings.trace or settings.dry_run
        self._feeder: Feeder | None = None
        """What draws the ``input`` iterable, unless it has been handed to a thread or a task."""
        if view.plan.policy.fed and not isinstance(settings.input, bytes | None):
            if not on_event_loop and not isinstance(settings.input, Iterable):
                raise TypeError(f"an async iterable as input, or an async file, {_NEEDS_ASYNC}")
            refuse_contested_body(settings.input)
            self._feeder = Feeder(view.shared, settings, planned.secrets, stop_requests.engine)
        self._delivery: Delivery | None = None
        has_sinks = any(planned.writers) or planned.spooled or request.log
        if has_sinks or settings.echo or settings.on_line or self._is_traced:
            sinks = planned.writers, planned.spooled, request.shared_output, request.log
            self._has_async_sink = has_async_sink(planned, on_event_loop)
            self._delivery = Delivery(view, settings, *sinks)

    @property
    def may_await_output(self) -> bool:
        """Whether the run's end may have to wait for an async sink, for as long as that takes."""
        return self._on_event_loop and bool(self._delivery)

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
        if self._delivery is None and self._feeder is None and not self._shared.process_events:
            return None if self._tasks is None else self._end_tasks()
        if self._is_serving:  # A callback is waiting on its own process.
            self.is_awaiting = False
            return None
        wait = None
        try:
            self._is_serving = True
            self._publish_process_events()
            with self._guard(self._give_up_delivery):
                wait = self._serve_output()
            with self._guard():
                wait = 0 if self._serve_input() else wait
        finally:
            self._is_serving = False
        return self._end_tasks() if wait is None else self._stop_requests.engine.now() + wait

    def feed_in_a_thread(self) -> Thread | None:
        """Give the ``input`` iterable, if there is one, a thread of its own, and return that."""
        feeder, self._feeder = self._feeder, None
        if feeder is None:
            return None
        return start_thread("cuprum-input", self._guard()(feeder.feed_in_this_thread))

    def finish(self, result: Result | None) -> None:
        """Tell the observers of the result, and let go of the user's sinks and input.

        ``result`` is None if another thread has won the race to conclude, and tells the observers.
        """
        if result is not None and (self._shared.plan.observed or observers.logs_warnings()):
            # Some are left if a callback has waited for its own process.
            self._publish_process_events()
            with self._guard():
                observers.publish_result(self._view, result, self._observers)
        if self._tasks is not None:  # One is left if a callback has waited for its own process.
            self._tasks.cancel(self._stop_requests.engine.now())
        # The tasks refer back to us, and a cycle would keep the output until a collection.
        self._delivery = self._feeder = self._tasks = None

    @contextmanager
    def _guard(self, on_error: Callback = do_nothing) -> Iterator[None]:
        """Catch what the user's code raises, stop the run, and have the run raise it at its end.

        The exception cannot simply propagate, since this may be a thread or a task of our own. But
        where the caller itself is waiting, Ctrl-C and the exit that ``handle_signals`` raises are
        interruptions like any other, and pass through.
        """
        try:
            yield
        except BaseException as error:
            if self._is_interruption(error):
                raise
            self.fail(error)
            on_error()

    def _is_interruption(self, error: BaseException) -> bool:
        is_signalled = isinstance(error, SystemExit) and self._stop_requests.program_signal
        is_exit = bool(isinstance(error, KeyboardInterrupt) or is_signalled)
        return is_exit and self.thread is None and in_main_thread()

    def _publish_process_events(self) -> None:
        while self._shared.process_events:
            with self._guard():
                notice = self._shared.process_events.popleft()
                observers.publish_process_event(self._view, notice, self._observers)

    def _serve_input(self) -> bool:
        """Draw some input, and return True if there is more to draw at once."""
        feeder, source = self._feeder, self._planned.request.settings.input
        is_real = self._stop_requests.engine.threaded
        if feeder is None or self._shared.done:
            return False
        if self._on_event_loop and is_async_input(source):
            self._feeder = None
            self._start_task("input", feeder.feed_in_this_task)
        elif self._on_event_loop and isinstance(source, IOBase) and is_real:
            self.feed_in_a_thread()  # A read of a pipe or a socket would block the event loop.
        return self._feeder is not None and feeder.step()

    def _serve_output(self) -> int | None:
        """Pass some output on, unless a task does that. One takes over if a sink is async."""
        delivery = self._delivery
        if delivery is None or (self._tasks and "output" in self._tasks.running):
            return None
        if self._shared.done or not self._has_async_sink:
            wait = self._deliver(delivery)
            # If a callback has waited for its own process, the run has concluded meanwhile, and
            # nobody will call us again.
            while wait == 0 and self._delivery is None and delivery and not delivery.has_coroutine:
                wait = self._deliver(delivery)
            # A lambda that calls an async function shows what it is only when it is called.
            if not delivery.has_coroutine:
                return wait
        if not self._on_event_loop:
            raise TypeError(f"a sink or on_line returned a coroutine, which {_NEEDS_ASYNC}")
        self._start_task("output", partial(self._deliver_in_this_task, delivery))
        return None

    async def _deliver_in_this_task(self, delivery: Delivery, wakeup: AsyncWakeup) -> None:
        engine = self._stop_requests.engine
        try:
            while delivery:
                # We read ``done`` first, or output that came after our last step could be missed.
                is_done = self._shared.done
                wait = self._deliver(delivery)
                await delivery.await_sinks()
                if wait is not None:
                    await engine.wait_async(wakeup, engine.now() + wait)
                elif is_done:
                    return
                else:
                    await wakeup.wait(None)
        except BaseException:
            self._give_up_delivery()
            raise

    def _start_task(self, name: str, work: Callable[[AsyncWakeup], Awaitable[None]]) -> None:
        from cuprum._run.user_tasks import UserTasks

        self._tasks = self._tasks or UserTasks(self._shared, self.fail)
        self._tasks.start(name, work)
        self.is_awaiting = True

    def _end_tasks(self) -> int | None:
        """Once the processes have gone, see the tasks to their end. Return when to come back."""
        if (tasks := self._tasks) is None or not self._shared.done:
            return None
        shared, made, now = self._shared, self._stop_requests.made, self._stop_requests.engine.now()
        if "output" in tasks.others() and self._delivery is not None:
            budget = self._planned.request.budget
            deadline = earliest(shared.state.timeout, budget.deadline() if budget else None)
            when = async_sinks.give_up_time(shared.state, made, shared.finished_at, deadline)
            if (when is None or now < when) and not requests.is_impatient(made):
                # Nothing wakes us when a paused budget is resumed.
                return when if when is not None or budget is None else now + _BUDGET_CHECK
            # The supervisor has finished with the run, so its state is now ours to change.
            shared.state = async_sinks.after_giving_up(shared.state, made, deadline)
            self._give_up_delivery()
        until = tasks.cancel(now)
        self.is_awaiting = until is not None
        return until

    def _deliver(self, delivery: Delivery) -> int | None:
        """Pass some output on. Return how soon to call again, or None if nothing is waiting."""
        now, made = self._stop_requests.engine.now(), self._stop_requests.made
        request = requests.for_undelivered_output(now, made, False)
        try:
            if request is None:
                wait = delivery.step()
                if wait == FULL_SINK_RETRY:
                    request = requests.for_undelivered_output(now, made, self._shared.done)
                if request is None:
                    return wait
        except LineTooLong:
            request = requests.for_too_much_output(now)
        except BaseException as error:
            # Only the verdict hears of this. The interruption itself is about to stop the
            # processes, and has to be the first to do so, since it chooses their signal.
            if self._is_interruption(error):
                self._stop_requests.made.append(requests.for_interrupted_delivery(now))
            raise
        self._stop_requests.tell(request)
        self._give_up_delivery()
        return 0

    def _give_up_delivery(self) -> None:
        delivery, self._delivery = self._delivery, None
        if delivery is not None:
            delivery.close()


def has_async_sink(planned: PlannedRun, on_event_loop: bool) -> bool:
    """Whether a sink or ``on_line`` is declared async. If it is and cannot be awaited, raise."""
    names = ["on_line"] * is_async(planned.request.settings.on_line)
    for output, writers in zip(planned.plan.outputs, planned.writers, strict=True):
        for writer in writers + planned.spooled * (output.stream == "stdout"):
            names += [output.stream] * (has_async(writer, "write") or has_async(writer, "drain"))
    if names and not on_event_loop:
        raise TypeError(f"{names[0]} is async, and so {_NEEDS_ASYNC}")
    return bool(names)
