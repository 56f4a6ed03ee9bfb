"""One call of ``run``: as many runs as ``retry`` asks for, or none at all in a dry run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cuprum._command.command import Command
from cuprum._core.retry import may_retry, retry_time
from cuprum._engine.system import Callback
from cuprum._host import shutdown
from cuprum._io.delivery import traced
from cuprum._io.sinks import Sink
from cuprum._options.budget import Budget
from cuprum._options.durations import nanoseconds
from cuprum._options.routing import Routes, rewinds_for_retry
from cuprum._options.settings import Settings
from cuprum._results.result import Result
from cuprum._run.finish import skipped
from cuprum._run.handle import RunHandle
from cuprum._run.tracing import is_skipped, trace_line
from cuprum._run.waiting import Steps
from cuprum._system.engines import current_engine

_LONGEST_NAP = 100_000_000


class Attempts:
    """For the thread or task that called, which is the home of each attempt in turn."""

    def __init__(
        self,
        commands: tuple[Command, ...],
        settings: Settings,
        routes: Routes,
        budget: Budget | None,
        on_event_loop: bool = False,
    ) -> None:
        self.settings = settings
        self._commands = commands
        self._budget = budget
        self._new_handle = partial(
            RunHandle, commands, settings, routes, budget, on_event_loop=on_event_loop
        )
        self._routes = routes
        self._rewinds = rewinds_for_retry(commands, settings, routes)
        self._trace: Sink | None = None
        self.handle = None if is_skipped(commands, settings, routes) else self._new_handle()
        """The latest attempt. A dry run has none."""
        self.engine = current_engine()
        self.listeners: list[Callback] = [] if self.handle is None else self.handle.listeners
        """Later attempts share this list."""
        self.result: Result | None = None
        self.has_room: Callable[[tuple[Command, ...]], bool] = bool
        """A batch sets it, to hold a later attempt back until there are descriptors for it."""
        self._failed: tuple[Result, ...] = ()
        self._failed_at: int | None = None
        """Set while we wait for the next attempt."""

    def submit(self) -> None:
        if self.handle is None:
            line = trace_line(self._commands, self.settings, self._routes)
            self._trace = traced(line, self.settings)
        else:
            self.handle.submit()

    def whole_run(self) -> Steps[None]:
        self.submit()
        while self.result is None:
            if self.handle is not None:
                yield from self.handle.until(bool)
            again = self.poll()
            if self.result is None and (self.handle is None or self.handle.result is not None):
                yield again

    def poll(self) -> int | None:
        """Do what is due, and say when to come back if nothing wakes us."""
        if self.result is not None:
            return None
        if self.handle is None:
            if self._trace is not None and not self._trace.push():
                return self.engine.now() + 2_000_000
            self.result = skipped(self._commands, self.settings, self.engine.now())
            return None
        again = self.handle.poll()
        if (result := self.handle.result) is None:
            return again
        if self._failed_at is None and not self._is_worth_retrying(result):
            self.result = result
            return None
        return self._try_again_when_due(result)

    def _is_worth_retrying(self, result: Result) -> bool:
        retry, handle = self.settings.retry, self.handle
        if retry is None or handle is None or handle.handover.user_error is not None:
            return False
        wanted = may_retry(handle.run.state, result.outcome, len(self._failed) + 1, retry.attempts)
        return wanted and (retry.when is None or bool(retry.when(result)))

    def _try_again_when_due(self, result: Result) -> int:
        assert self.settings.retry is not None
        now = self.engine.now()
        if self._failed_at is None:
            self._failed, self._failed_at = (*self._failed, replace(result, earlier=())), now
        backoff = nanoseconds("backoff", self.settings.retry.backoff) or 0
        budget = None if self._budget is None else self._budget._limit()
        due = retry_time(self._failed_at, len(self._failed), backoff, budget)
        if now < due and shutdown.signal_for_this_thread() is None:
            # Nothing wakes us if the budget is resumed, or the host is told to stop.
            return min(due, now + _LONGEST_NAP) if self.engine.threaded else due
        if not self.has_room(self._commands):
            return now + _LONGEST_NAP
        for rewind in self._rewinds:
            rewind()
        handle = self._new_handle(earlier=self._failed)
        handle.listeners = handle.run.listeners = self.listeners
        self.handle, self._failed_at = handle, None
        self.submit()
        return now

    def error(self) -> BaseException | None:
        return None if self.handle is None else self.handle.error()

    def checked_result(self) -> Result:
        if (error := self.error()) is not None:
            raise error
        assert self.result is not None
        return self.result

    # Being interrupted. The latest attempt is then the last.

    def interrupt(self, interruption: BaseException) -> None:
        if self.handle is not None:
            self.handle.interrupt(interruption)

    def conclusion(self) -> Steps[None]:
        if self.handle is not None:
            yield from self.handle.conclusion()
            self.result = self.handle.result

    def conclude_later(self) -> None:
        if self.handle is not None:
            self.handle.conclude_later()
