"""``run_many``: runs many commands, a few at a time, and collects their results.

A batch has no thread or task of its own. ``_Runner.steps`` is one generator of waits (see
``_run/waiting.py``), which the blocking and the async entry point both drive. Each turn polls the
runs that have news, and then starts one more if fewer than ``limit`` are running and enough
descriptors are free. ``_core/batch.py`` decides which run is next, and when to start no more.

A target is known by its *index*, which is its position among the targets.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from operator import length_hint
from typing import Literal, Unpack
from weakref import WeakKeyDictionary

from cuprum._batch.admission import DescriptorCounter, Sharing
from cuprum._batch.job import Job, contents_of, leaders_of
from cuprum._batch.progress import ProgressBar
from cuprum._command import arguments
from cuprum._command.command import Command, Pipeline, Target, commands_of
from cuprum._command.display import describe, escape
from cuprum._core import batch as core
from cuprum._core.batch import Schedule
from cuprum._core.deadlines import soonest
from cuprum._core.state import Outcome
from cuprum._engine.plan import Plan
from cuprum._host.threads import Callback
from cuprum._io.delivery import FULL_SINK_RETRY
from cuprum._io.labels import end_open_lines
from cuprum._io.sinks import SharedOutput
from cuprum._options.budget import current_budget
from cuprum._options.checks import Duration, callback, count, flag, nanoseconds, or_none
from cuprum._options.options import Options
from cuprum._options.routing import refuse_for_many_runs, routes_for
from cuprum._options.settings import Settings
from cuprum._results.errors import BatchFailed, CuprumError, Interrupted
from cuprum._results.result import Batch, ErrorRecord, Result
from cuprum._run.api import new_invocation
from cuprum._run.invocation import Invocation
from cuprum._run.planning import PlannedRun, plan_run
from cuprum._run.recording import skipped
from cuprum._run.request import RunRequest
from cuprum._run.user_code import has_async_sink
from cuprum._run.waiting import Steps, drive_to_the_end
from cuprum._system.engines import current_engine

_DESCRIPTOR_RETRY_INTERVAL = 50_000_000
"""How many nanoseconds a run waits before it looks again for free descriptors."""
_MOST_NAMED = 10
"""How many of its runs the message of ``BatchFailed`` tells of."""


async def run_many(
    targets: Iterable[Target | Job],
    *,
    limit: int | None = None,
    stop_on_failure: bool | Literal["now"] = True,
    stop_after: Duration = None,
    on_result: Callable[[int, Result], object] | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Batch:
    """Run many commands or pipelines, a few at a time, and return a :class:`Batch` of their
    results.

    At most ``limit`` of them run at once. The default is the number of CPUs that your program may
    use. Items are taken from ``targets`` only as they are needed, so it may be a generator.

    After a failure, no more runs are started, and those that are running may finish. Pass
    ``stop_on_failure="now"`` to stop those too, or ``stop_on_failure=False`` to carry on with the
    whole batch. ``stop_after`` is a time after which no more runs are started.

    ``on_result(index, result)`` is called as each run ends, and ``progress=True`` draws a progress
    bar. The ``options`` apply to each run, unless a :class:`Job` has its own. A batch that is not
    ``ok`` raises :class:`BatchFailed`, unless you pass ``check=False``.
    """
    from cuprum._run import awaiting

    await awaiting.checkpoint_if_cancelled()
    runner = _Runner(targets, limit, stop_on_failure, stop_after, on_result, progress, options)
    await awaiting.drive_to_the_end(runner, runner.steps(on_event_loop=True))
    return runner.checked_batch()


def run_many_sync(
    targets: Iterable[Target | Job],
    *,
    limit: int | None = None,
    stop_on_failure: bool | Literal["now"] = True,
    stop_after: Duration = None,
    on_result: Callable[[int, Result], object] | None = None,
    progress: bool = False,
    **options: Unpack[Options],
) -> Batch:
    """The blocking form of :func:`run_many`."""
    runner = _Runner(targets, limit, stop_on_failure, stop_after, on_result, progress, options)
    drive_to_the_end(runner, runner.steps(on_event_loop=False))
    return runner.checked_batch()


class _Runner:
    """One call of ``run_many``. It is a ``Waitable``, so an interruption stops all of its runs.

    All its work, callbacks included, is done by the thread or task that made the call. Only
    ``_notify`` is called from other threads.
    """

    def __init__(
        self,
        targets: Iterable[Target | Job],
        limit: int | None,
        stop_on_failure: bool | Literal["now"],
        stop_after: Duration,
        on_result: Callable[[int, Result], object] | None,
        progress: bool,
        options: Mapping[str, object],
    ) -> None:
        self.engine = current_engine()
        self.listeners: list[Callback] = []
        limit = _usable_cpus() if limit is None else count("limit", limit, 1)
        shared = SharedOutput()
        self._shared_output = shared if flag("progress", progress) or limit > 1 else None
        self._settings = Settings("run_many", options)
        self._budget = current_budget.get()
        self._routes = routes_for(self._settings)
        refuse_for_many_runs(self._settings, self._routes, "run")
        or_none(callback)("on_result", on_result)
        self._on_result = on_result
        span = nanoseconds("stop_after", stop_after)
        stop_at = None if span is None else self.engine.now() + span
        if not isinstance(stop_on_failure, bool) and stop_on_failure != "now":
            kind = ValueError if isinstance(stop_on_failure, str) else TypeError
            raise kind(f"stop_on_failure must be True, False or 'now', not {stop_on_failure!r}")
        self._tally = core.Tally(stop_on_failure, stop_at)
        """Whether a failure or the clock has told the batch to stop."""
        if isinstance(targets, str | Command | Pipeline | Job) or not isinstance(targets, Iterable):
            given = type(targets).__name__
            raise TypeError(f"targets must be an iterable of commands, not {given}")
        self._sharing = Sharing()
        self._targets = chain(targets)
        """Once this has ended it stays so, whereas a file would read on after its end."""
        self._taken = 0
        self._results: dict[int, Result] = {}
        self._running: dict[int, Invocation] = {}
        self._unstarted: dict[int, PlannedRun] = {}
        """The runs that have been planned but not started. They wait for the jobs that they follow,
        for a free place, or for descriptors."""
        self._indices = WeakKeyDictionary[Job, list[int]]()
        """The keys are weak so that a long batch does not keep every job in memory. A job that
        nobody else refers to can never turn up in a later ``after``."""
        self._schedule = Schedule(limit)
        self._descriptors = DescriptorCounter()
        self._to_poll: deque[int] = deque()
        """The indices of the runs that have news. Other threads append to it too: see
        ``_notify``."""
        self._bar = ProgressBar(length_hint(targets), shared) if progress else None
        self._at_hand = len(targets) if isinstance(targets, list | tuple) else 0
        """How many targets to plan at the start, so that a mistake is raised before any runs."""

    def steps(self, *, on_event_loop: bool) -> Steps[None]:
        self._on_event_loop = on_event_loop
        self._take(self._at_hand)
        bar = self._bar
        try:
            while True:
                poll_at = soonest(self._collect(), self._advance())
                if poll_at is None and not self._running:
                    return
                # A run that is due again at once may be in the middle of writing a line.
                if bar and (poll_at is None or poll_at > self.engine.now() + FULL_SINK_RETRY):
                    bar.show(len(self._results))
                yield poll_at
                if bar:
                    bar.hide()
        finally:
            if bar:
                bar.show(len(self._results), is_last=True)

    def checked_batch(self) -> Batch:
        """Build the ``Batch``, and raise for a failure if ``check`` is set.

        Every target that never started gets a ``SKIPPED`` result, so this exhausts the iterable.
        """
        reason = core.reason(self._tally)
        cause = "its batch ran out of time" if self._tally.out_of_time else "another run had failed"
        untaken = enumerate(map(self._plan, self._targets), self._taken)
        for index, planned in chain(self._unstarted.items(), untaken):
            self._skip(index, planned, cause)
        batch = Batch(tuple(self._results[index] for index in sorted(self._results)), reason)
        if self._settings.check and (batch.failures or reason != "completed"):
            raise _failure(batch, self._schedule.skipped_for)
        return batch

    def _plan(self, target: Target | Job) -> PlannedRun:
        """Plan the run of one target. A job's own options override those of the batch."""
        request = RunRequest((), self._settings, self._budget, shared_output=self._shared_output)
        if not isinstance(target, Job):
            return plan_run(request._replace(commands=commands_of(target), routes=self._routes))
        commands, options = contents_of(target)
        env = self._settings.env + arguments.overlay("env", options.get("env"))
        settings = Settings("Job", {**self._settings.given, **options, "env": dict(env)})
        return plan_run(request._replace(commands=commands, settings=settings))

    def _advance(self) -> int | None:
        """Take at most one more target, and start at most one run.

        Return the time at which to call again, or None if nothing can start until a run has ended.
        Spawning blocks the event loop, so we start only one run, and then let other tasks go first.
        """
        if core.is_stopped(self._tally) or not self._schedule.has_room:
            return None
        if (index := self._schedule.next_to_start()) is None:
            # The iterable may be slow, and a run may fail meanwhile. So we start nothing this turn.
            return self.engine.now() if self._take(1) else None
        budget = self._budget.deadline() if self._budget else None
        self._tally = core.before_start(self._tally, self.engine.now(), budget)
        if not core.is_stopped(self._tally):
            if not self._can_start(self._unstarted[index].plan):
                # Nothing tells us when descriptors become free, so a run that lacks them polls.
                return self.engine.now() + _DESCRIPTOR_RETRY_INTERVAL
            self._start(index)
        return self.engine.now()

    def _take(self, most: int) -> bool:
        """Plan the next targets and add them to the schedule. Return False if there are no more."""
        targets = [*islice(self._targets, most)]
        for target in targets:
            index, self._taken = self._taken, self._taken + 1
            after = leaders_of(target, index, self._indices) if isinstance(target, Job) else ()
            self._unstarted[index] = planned = self._plan(target)
            self._sharing.admit(planned)
            has_async_sink(planned, self._on_event_loop)  # This raises if we could not await one.
            self._skip_followers(self._schedule.add(after, planned.request.settings.dry_run))
        return bool(targets)

    def _start(self, index: int) -> None:
        self._schedule.start_next()
        planned = self._unstarted.pop(index)
        call = new_invocation(planned, on_event_loop=self._on_event_loop, can_start=self._can_start)
        self._running[index] = call
        # We listen before the run begins, so that none of its news is missed. We also poll it once
        # unasked, since a run may have work for us, such as its input, without announcing it.
        call.listeners.append(partial(self._notify, index))
        call.begin()
        self._to_poll.append(index)

    def _skip_followers(self, indices: list[int]) -> None:
        """Skip these runs, since a job that they follow did not succeed."""
        for index in indices:
            leader = self._schedule.skipped_for[index]
            name = _name_of(self._results[leader])
            cause = f"it follows target {leader}, {name}, which did not succeed"
            self._skip(index, self._unstarted.pop(index), cause)

    def _skip(self, index: int, planned: PlannedRun, cause: str) -> None:
        result = skipped(planned, self.engine.now())
        error = ErrorRecord(CuprumError, f"{_name_of(result)} was skipped: {cause}", {})
        self._results[index] = replace(result, _error=error)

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
        """Note that a run has news, and wake the batch. The supervisor's thread calls this.

        It races with ``_collect``, and takes no lock, since appending to a deque is atomic. The
        index is appended before the batch is woken. In the other order, the batch could wake, find
        nothing, and go back to sleep with the news unread.
        """
        self._to_poll.append(index)
        # We go through a copy, since the batch's own thread may be adding or removing its listener.
        for listener in tuple(self.listeners):
            listener()

    def _collect(self) -> int | None:
        """Poll the runs that have news, and return the earliest time at which one is due again."""
        earliest = None
        # Other threads append while we pop, but only we pop, so the deque holds at least as many as
        # we count. We take just those, or a busy run could keep us here, and drop the duplicates.
        # An index is removed before its run is polled, so news during the poll queues it again.
        for index in dict.fromkeys(self._to_poll.popleft() for _ in range(len(self._to_poll))):
            if (call := self._running.get(index)) is None:
                # The run has already been reported, and this was a late notification.
                continue
            poll_at = call.poll()
            if call.result is not None:
                self._finished(index, call, call.result)
            elif poll_at is not None:
                self._to_poll.append(index)
                earliest = soonest(poll_at, earliest)
        return earliest

    def _finished(self, index: int, call: Invocation, result: Result) -> None:
        """Record the result of a run, and act on it: stop or skip other runs, and report it."""
        self._results[index] = result
        was_stopping = core.stops_runs(self._tally)
        fired = None if call.view is None else call.view.state.fired
        self._tally = core.after_run(self._tally, result.outcome, fired)
        if core.stops_runs(self._tally) and not was_stopping:
            for other in self._running.values():
                if other.result is None:
                    other.stop()
        self._skip_followers(self._schedule.end(index, result.outcome))
        # A run's own failure goes into the batch's results. Anything else, such as an exception
        # from a callback or a signal to this program, ends the whole batch.
        error = call.error()
        is_ordinary = isinstance(error, CuprumError) and error.result is result
        if error is not None and (not is_ordinary or isinstance(error, Interrupted)):
            raise error
        self._report(index)

    def _report(self, index: int) -> None:
        """Remove a run that has ended from ``_running``, and pass its result to ``on_result``."""
        result = self._running.pop(index).result
        if self._on_result is not None and result is not None:
            if self._shared_output is not None:
                end_open_lines(self._shared_output)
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


def _name_of(result: Result) -> str:
    label = "" if result.label is None else f"[{escape(result.label)}] "
    return label + describe([stage.argv for stage in result.stages])


def _failure(batch: Batch, followers: Iterable[int]) -> BatchFailed:
    """The error for a batch. It tells of each failure, and of the jobs skipped for one."""
    results, failures = batch.results, batch.failures
    message = f"{len(failures)} of {len(results)} runs failed"
    if stopped := sum(result.outcome is Outcome.STOPPED for result in results):
        message += f", {stopped} {'was' if stopped == 1 else 'were'} stopped"
    if never := sum(result.outcome is Outcome.SKIPPED for result in results):
        message += f", and {never} never started"
        message += "" if batch.reason == "completed" else f" (reason: {batch.reason})"
    named = [*failures, *sorted(followers)]
    message += "".join(f"\ntarget {index}: {results[index].error}" for index in named[:_MOST_NAMED])
    if len(named) > _MOST_NAMED:
        message += f"\n... and {len(named) - _MOST_NAMED} more, in this error's batch.results"
    return BatchFailed(message, batch=batch, result=results[failures[0]] if failures else None)


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
