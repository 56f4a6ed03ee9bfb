"""``run_many``: runs many commands, a few at a time, and collects their results.

A batch has no thread or task of its own. ``_Runner.steps`` is one generator of waits, which the
blocking and the async entry point both drive. Each turn polls the runs that have news, and then
starts one more if there is a place and there are enough free descriptors. Which one is decided in
``_core/batch.py``, and when to stop in ``_core/batch.py``.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import length_hint
from typing import Any, Literal, Unpack

from cuprum._batch.admission import DescriptorCounter, Sharing
from cuprum._batch.job import Job, JobIndices, contents_of
from cuprum._command import arguments
from cuprum._command.command import Command, Pipeline, Target, commands_of
from cuprum._core import batch as core
from cuprum._core.batch import Schedule
from cuprum._core.deadlines import soonest
from cuprum._core.state import Outcome
from cuprum._engine.plan import Plan
from cuprum._host.threads import Callback
from cuprum._io.sinks import SharedOutput
from cuprum._options.budget import current_budget
from cuprum._options.checks import Duration, callback, count, flag, nanoseconds
from cuprum._options.options import BlockingOptions
from cuprum._options.routing import refuse_for_many_runs, routes_for
from cuprum._options.settings import Settings
from cuprum._results.errors import BatchFailed, CuprumError, Interrupted
from cuprum._results.result import Batch, Result
from cuprum._run.api import new_call
from cuprum._run.invocation import Invocation
from cuprum._run.planning import PlannedRun, RunRequest, plan_run
from cuprum._run.recording import skipped
from cuprum._run.waiting import Steps, drive_to_the_end
from cuprum._system.engines import current_engine

_DESCRIPTOR_RETRY_INTERVAL = 50_000_000


async def run_many(
    targets: Iterable[Target | Job],
    *,
    limit: int | None = None,
    stop_on_failure: bool | Literal["now"] = True,
    stop_after: Duration = None,
    on_result: Callable[[int, Result], object] | None = None,
    progress: bool = False,
    **options: Unpack[BlockingOptions],
) -> Batch:
    """Run the targets, taken lazily, ``limit`` at a time (by default, one per usable CPU).

    After a failure (unless ``stop_on_failure=False``) or once ``stop_after`` has passed, no more
    are started, and those running finish. With ``stop_on_failure="now"`` a failure stops those too.
    ``on_result(index, result)`` is called as each run ends, and ``progress=True`` draws a tqdm bar.
    The options apply to each run, unless a :class:`Job` has its own, and with ``check=True`` a
    batch that is not ``ok`` raises :class:`BatchFailed`.
    """
    from cuprum._run import awaiting

    await awaiting.checkpoint_if_cancelled()
    runner = _Runner(
        targets, limit, stop_on_failure, stop_after, on_result, progress, options, True
    )
    await awaiting.drive_to_the_end(runner, runner.steps())
    return runner.checked_batch()


def run_many_sync(
    targets: Iterable[Target | Job],
    *,
    limit: int | None = None,
    stop_on_failure: bool | Literal["now"] = True,
    stop_after: Duration = None,
    on_result: Callable[[int, Result], object] | None = None,
    progress: bool = False,
    **options: Unpack[BlockingOptions],
) -> Batch:
    """:func:`run_many`, blocking."""
    runner = _Runner(
        targets, limit, stop_on_failure, stop_after, on_result, progress, options, False
    )
    drive_to_the_end(runner, runner.steps())
    return runner.checked_batch()


class _Runner:
    """One batch, in the thread or task that called it, which also runs the callbacks."""

    def __init__(
        self,
        targets: Iterable[Target | Job],
        limit: int | None,
        stop_on_failure: bool | Literal["now"],
        stop_after: Duration,
        on_result: Callable[[int, Result], object] | None,
        progress: bool,
        options: Mapping[str, object],
        on_event_loop: bool,
    ) -> None:
        self.engine = current_engine()
        self.listeners: list[Callback] = []
        self._limit = _usable_cpus() if limit is None else count("limit", limit, 1)
        self._shared_output = SharedOutput() if self._limit > 1 else None
        self._settings = Settings("run_many", options)
        self._routes = routes_for(self._settings)
        refuse_for_many_runs(self._settings, self._routes, "run")
        if on_result is not None:
            callback("on_result", on_result)
        self._on_result = on_result
        self._on_event_loop = on_event_loop
        self._budget = current_budget.get()
        span = nanoseconds("stop_after", stop_after)
        stop_at = None if span is None else self.engine.now() + span
        if not isinstance(stop_on_failure, bool) and stop_on_failure != "now":
            kind = ValueError if isinstance(stop_on_failure, str) else TypeError
            raise kind(f"stop_on_failure must be True, False or 'now', not {stop_on_failure!r}")
        self._tally = core.Tally(stop_on_failure, stop_at)
        if isinstance(targets, str | Command | Pipeline | Job) or not isinstance(targets, Iterable):
            raise TypeError(
                f"targets must be an iterable of commands, not {type(targets).__name__}"
            )
        if isinstance(targets, list | tuple):
            # All the targets are at hand, so a mistake in any can be raised before one starts.
            preflight, indices = Sharing(), JobIndices()
            for target in targets:
                indices.add(target)
                preflight.admit(self._plan(target))
        self._sharing = Sharing()
        self._targets = iter(targets)
        self._results: list[Result | None] = []
        self._running: dict[int, Invocation] = {}
        self._unstarted: dict[int, PlannedRun] = {}
        """Those that have been taken from the targets, and wait for others or for descriptors."""
        self._has_more_targets = True
        self._indices = JobIndices()
        self._schedule = Schedule(self._limit)
        self._descriptors = DescriptorCounter()
        self._to_poll: deque[int] = deque()
        """The indices of the runs that have news. The supervisor's thread appends to it too."""
        self._first_error: str | None = None
        self._bar = _progress_bar(targets) if flag("progress", progress) else None

    def steps(self) -> Steps[None]:
        try:
            yield from self._run_all()
        finally:
            if self._bar is not None:
                self._bar.close()

    def checked_batch(self) -> Batch:
        now = self.engine.now()
        for index, planned in self._unstarted.items():
            self._results[index] = skipped(planned, now)
        never_started = (skipped(self._plan(target), now) for target in self._targets)
        batch = Batch((*filter(None, self._results), *never_started), core.reason(self._tally))
        if self._settings.check and (batch.failures or batch.reason != "completed"):
            raise self._failure(batch)
        return batch

    def _plan(self, target: Target | Job) -> PlannedRun:
        request = RunRequest((), self._settings, self._budget, shared_output=self._shared_output)
        if not isinstance(target, Job):
            return plan_run(request._replace(commands=commands_of(target), routes=self._routes))
        commands, options = contents_of(target)
        env = self._settings.env + arguments.overlay("env", options.get("env"))
        settings = Settings("Job", {**self._settings.given, **options, "env": dict(env)})
        settings.refuse_async_input()
        return plan_run(request._replace(commands=commands, settings=settings))

    def _run_all(self) -> Steps[None]:
        while True:
            poll_at = self._collect()
            if (due := self._advance()) is not None:
                yield soonest(poll_at, due)
            elif self._running:
                yield poll_at
            else:
                return

    def _advance(self) -> int | None:
        """Take one target or start one run. Return when to call again, or None if a run has to end
        first. Spawning blocks the event loop, so other tasks get a turn after each."""
        if core.is_stopped(self._tally) or not self._schedule.has_room:
            return None
        if self._schedule.next_to_start() is None:
            if not self._take_target():
                return None
            self._collect()  # The iterable may have been slow, and a run may have failed meanwhile.
        if (index := self._schedule.next_to_start()) is not None:
            budget = self._budget.deadline() if self._budget else None
            self._tally = core.before_start(self._tally, self.engine.now(), budget)
            if not core.is_stopped(self._tally):
                if not self._can_start(self._unstarted[index].plan):
                    # Nothing tells us when descriptors become free, so a run that lacks them polls.
                    return self.engine.now() + _DESCRIPTOR_RETRY_INTERVAL
                self._start(index)
        return self.engine.now()

    def _take_target(self) -> bool:
        """Whether there was one."""
        if not self._has_more_targets:
            return False
        try:
            target = next(self._targets)
        except StopIteration:
            self._has_more_targets = False
            return False
        planned, after = self._plan(target), self._indices.add(target)
        self._sharing.admit(planned)
        self._unstarted[len(self._results)] = planned
        self._results.append(None)
        self._skip(self._schedule.add(after, planned.request.settings.dry_run))
        return True

    def _start(self, index: int) -> None:
        self._schedule.start_next()
        planned = self._unstarted.pop(index)
        call = new_call(planned, on_event_loop=self._on_event_loop, can_start=self._can_start)
        self._running[index] = call
        call.listeners.append(partial(self._notify, index))
        call.begin()
        self._to_poll.append(index)

    def _skip(self, indices: list[int]) -> None:
        for index in indices:
            self._results[index] = skipped(self._unstarted.pop(index), self.engine.now())
            if self._bar is not None:
                self._bar.update()

    def _can_start(self, plan: Plan) -> bool:
        """Whether to start a run now, or to wait for others to free their descriptors.

        If no other run holds any, waiting would not help, so the run starts and takes its chance.
        """
        # A remote stage needs about three times as many as a local one.
        stages = len(plan.stages) + 2 * len(plan.policy.remote)
        if not self.engine.threaded or self._descriptors.reserve(stages):
            return True
        return not any(call.holds_descriptors for call in self._running.values())

    def _notify(self, index: int) -> None:
        self._to_poll.append(index)
        for listener in tuple(self.listeners):
            listener()

    def _collect(self) -> int | None:
        """Poll the runs that have news, and return the earliest time at which one is due again."""
        earliest = None
        for index in dict.fromkeys(self._to_poll.popleft() for _ in range(len(self._to_poll))):
            if (call := self._running.get(index)) is None:
                continue
            poll_at = call.poll()
            if call.result is not None:
                self._finished(index, call, call.result)
            elif poll_at is not None:
                self._to_poll.append(index)
                earliest = soonest(poll_at, earliest)
        return earliest

    def _finished(self, index: int, call: Invocation, result: Result) -> None:
        self._results[index] = result
        was_stopping = core.stops_runs(self._tally)
        fired = None if call.view is None else call.view.state.fired
        self._tally = core.after_run(self._tally, result.outcome, fired)
        if core.stops_runs(self._tally) and not was_stopping:
            for other in self._running.values():
                if other.result is None:
                    other.stop()
        self._skip(self._schedule.end(index, result.outcome))
        if (error := call.error()) is not None:
            is_ordinary = isinstance(error, CuprumError) and error.result is result
            if not is_ordinary or isinstance(error, Interrupted):
                raise error
            self._first_error = self._first_error or f"target {index}: {error}"
        if self._bar is not None:
            self._bar.update()
        self._report(index)

    def _report(self, index: int) -> None:
        result = self._running.pop(index).result
        if self._on_result is not None and result is not None:
            self._on_result(index, result)

    def interrupt(self, interruption: BaseException) -> None:
        for call in self._running.values():
            call.interrupt(interruption)

    def until_stopped(self) -> Steps[None]:
        for call in self._running.values():
            yield from call.until_stopped()
        for index in [index for index, each in self._running.items() if each.result]:
            # An error from ``on_result`` must not replace the exception that ended the batch.
            with suppress(Exception):
                self._report(index)

    def conclude_later(self) -> None:
        for call in self._running.values():
            call.conclude_later()

    def _failure(self, batch: Batch) -> BatchFailed:
        failures = batch.failures
        never = sum(result.outcome is Outcome.SKIPPED for result in batch.results)
        message = f"{len(failures)} of {len(batch.results)} runs failed"
        if stopped := sum(result.outcome is Outcome.STOPPED for result in batch.results):
            message += f", {stopped} {'was' if stopped == 1 else 'were'} stopped"
        if never:
            message += f", and {never} never started"
            message += "" if batch.reason == "completed" else f" (reason: {batch.reason})"
        if self._first_error:
            message += f"\nfirst, {self._first_error}"
        return BatchFailed(
            message, batch=batch, result=batch.results[failures[0]] if failures else None
        )


def _usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _progress_bar(targets: Iterable[object]) -> Any:
    try:
        from tqdm import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm: pip install tqdm") from None

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # Its monitor is a thread that would outlive the batch.

    Bar.set_lock(threading.RLock())  # Its default lock starts a helper process on Python 3.14.
    return Bar(total=length_hint(targets) or None, unit="run", miniters=1)
