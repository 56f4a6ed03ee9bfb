"""One call of ``run``: as many runs as ``retry`` asks for, or none at all in a dry run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from cuprum._command.command import Command
from cuprum._core.retry import may_retry, retry_time
from cuprum._engine.system import Callback
from cuprum._host import shutdown
from cuprum._options.budget import Budget
from cuprum._options.durations import nanoseconds
from cuprum._options.routing import Routes
from cuprum._options.settings import Settings
from cuprum._results.result import Result
from cuprum._run.finish import skipped
from cuprum._run.handle import RunHandle, trace
from cuprum._run.waiting import Steps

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
        self.handle = self._new_handle()
        """The latest attempt."""
        self.engine = self.handle.engine
        self.listeners: list[Callback] = self.handle.listeners
        """Later attempts share this list."""
        self.result: Result | None = None
        self.has_room: Callable[[tuple[Command, ...]], bool] = bool
        """A batch sets it, to hold a later attempt back until there are descriptors for it."""
        self._failed: tuple[Result, ...] = ()
        self._failed_at: int | None = None
        """Set while we wait for the next attempt."""

    def submit(self) -> None:
        if self.settings.dry_run:
            trace(self._commands, self.settings)
            self.result = skipped(self._commands, self.settings, self.engine.now())
        else:
            self.handle.submit()

    def whole_run(self) -> Steps[None]:
        self.submit()
        while self.result is None:
            yield from self.handle.conclusion()
            again = self.poll()
            if self.result is None and self.handle.result is not None:
                yield again

    def poll(self) -> int | None:
        """Do what is due, and say when to come back if nothing wakes us."""
        if self.result is not None:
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
        if retry is None or handle.handover.user_error is not None:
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
        handle = self._new_handle(earlier=self._failed)
        handle.listeners = handle.run.listeners = self.listeners
        self.handle, self._failed_at = handle, None
        self.submit()
        return now

    def error(self) -> BaseException | None:
        return None if self.settings.dry_run else self.handle.error()

    def checked_result(self) -> Result:
        if (error := self.error()) is not None:
            raise error
        assert self.result is not None
        return self.result

    # Being interrupted. The latest attempt is then the last.

    def interrupt(self, interruption: BaseException) -> None:
        if not self.settings.dry_run:
            self.handle.interrupt(interruption)

    def conclusion(self) -> Steps[None]:
        if not self.settings.dry_run:
            yield from self.handle.conclusion()
            self.result = self.handle.result

    def conclude_later(self) -> None:
        self.handle.conclude_later()
