"""A call with ``retry``: one run after another, until one succeeds or is not worth repeating."""

import os
from collections.abc import Callable
from dataclasses import replace

from cuprum._core.timeouts import Deadline
from cuprum._core.verdict import may_retry, retry_time, retry_wait
from cuprum._engine.plan import Plan
from cuprum._host import shutdown
from cuprum._options.checks import nanoseconds
from cuprum._options.rewinding import rewinds_for
from cuprum._options.values import Retry
from cuprum._results.result import Result
from cuprum._run.call import Call
from cuprum._run.planning import PlannedRun, plan_run
from cuprum._run.run import Run
from cuprum._run.waiting import Steps

_LONGEST_SLEEP = 100_000_000


class Retrying(Call):
    """For the thread or task that called, which runs the callbacks of each attempt in turn."""

    def __init__(
        self, planned: PlannedRun, on_event_loop: bool, can_start: Callable[[Plan], bool] | None
    ) -> None:
        """``can_start`` lets a batch delay a later attempt until it has descriptors to spare."""
        self._request = request = planned.request
        self._retry: Retry = request.settings.retry
        self._rewinds = rewinds_for(planned.plan, request.settings, planned.routes)
        self._can_start = can_start
        self._run = Run(planned, on_event_loop=on_event_loop)
        """The latest attempt. If the caller is interrupted, it is the last."""
        self.engine, self.listeners = self._run.engine, self._run.listeners
        self._failed: tuple[Result, ...] = ()
        self._due: int | None = None
        """The time of the next attempt, while we wait for it."""
        self._is_stopped = False

    def begin(self) -> None:
        self._run.begin()

    def poll(self) -> int | None:
        if self.result is not None:
            return None
        again = self._run.poll()
        if (result := self._run.result) is None:
            return again
        if self._is_stopped:
            self.result = result
            return None
        if self._due is None:
            if not self._is_worth_retrying(result):
                self.result = result
                return None
            self._failed += (replace(result, earlier=()),)
            self._due = self.engine.now() + self._next_wait()
        return self._try_again_when_due(self._due)

    def _next_wait(self) -> int:
        retry = self._retry
        # The ``random`` module would disturb a sequence that the host has seeded, and hosts with
        # the same seed would all try again at the same moment.
        chance = int.from_bytes(os.urandom(4)) / 2**32
        backoff = nanoseconds("backoff", retry.backoff) or 0
        longest = nanoseconds("max_backoff", retry.max_backoff)
        return retry_wait(len(self._failed), backoff, longest, retry.jitter * chance)

    def _is_worth_retrying(self, result: Result) -> bool:
        retry, run = self._retry, self._run
        wanted = may_retry(run.state, result.outcome, len(self._failed) + 1, retry.attempts)
        return (
            wanted and not run.has_user_error and (retry.when is None or bool(retry.when(result)))
        )

    def _try_again_when_due(self, due: int) -> int:
        now, budget = self.engine.now(), self._request.budget
        due = retry_time(due, budget._deadline() if budget else None)
        if now < due and shutdown.signal_for_this_thread() is None:
            # Nothing wakes us if the budget is resumed, or the host is told to stop.
            return min(due, now + _LONGEST_SLEEP) if self.engine.threaded else due
        if self._can_start is not None and not self._can_start(self._run.plan):
            return now + _LONGEST_SLEEP
        for rewind in self._rewinds:
            rewind()
        # The routes stay, so that a relative path means the same file even after a ``chdir``.
        planned = plan_run(self._request._replace(routes=self._run.planned.routes), is_retry=True)
        on_event_loop = self._run.on_event_loop
        self._run = Run(
            planned, on_event_loop=on_event_loop, earlier=self._failed, listeners=self.listeners
        )
        self._due = None
        self._run.begin()
        return now

    def error(self) -> BaseException | None:
        return self._run.error()

    def interrupt(self, interruption: BaseException) -> None:
        self._run.interrupt(interruption)

    def stop(self) -> None:
        """Between two attempts, the one that has failed becomes the last."""
        self._is_stopped = True
        self._run.stop()
        for listener in tuple(self.listeners):  # A run that has ended wakes nobody.
            listener()

    def until_stopped(self) -> Steps[None]:
        yield from self._run.until_stopped()
        self.result = self._run.result

    def conclude_later(self) -> None:
        self._run.conclude_later()

    @property
    def fired(self) -> Deadline | None:
        return self._run.fired

    @property
    def has_spawned(self) -> bool:
        return self._run.has_spawned

    @property
    def holds_descriptors(self) -> bool:
        return self._run.holds_descriptors
