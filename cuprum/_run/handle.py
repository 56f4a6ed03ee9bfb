"""The caller's side of one run: all that runs user code, from submission to the result."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from cuprum._command.command import Command
from cuprum._core import events
from cuprum._core.state import Outcome
from cuprum._core.timeouts import soonest
from cuprum._core.verdict import verdict
from cuprum._engine.executor import Executor
from cuprum._options.options import Settings
from cuprum._options.routing import Routes
from cuprum._options.scope import current_scope
from cuprum._results.messages import Narrator
from cuprum._results.result import Result
from cuprum._run.commit import Commit
from cuprum._run.finish import record
from cuprum._run.observers import Reporter, wants_notices
from cuprum._run.prepare import first_state, make_plan, secrets_of
from cuprum._run.waiting import Interrupted, Steps, guarded, signal_for
from cuprum._system.engines import current_engine

if TYPE_CHECKING:
    from cuprum._io.delivery import Delivery
    from cuprum._io.input import Feeder
    from cuprum._options.budget import Budget

RETRY = 2_000_000


class RunHandle:
    def __init__(
        self,
        commands: tuple[Command, ...],
        settings: Settings,
        routes: Routes,
        budget: "Budget | None",
        *,
        live: bool = False,
        on_event_loop: bool = False,
    ) -> None:
        self.engine = current_engine()
        self.settings = settings
        scope = current_scope.get()
        secrets = secrets_of(commands, settings, scope)
        observed = wants_notices(scope.observers)
        plan = make_plan(
            commands, settings, routes, scope, secrets, budget, live=live, observed=observed
        )
        self._started_at = self.engine.now()
        state = first_state(commands, settings, plan, self._started_at)
        self.executor = Executor(self.engine.loop, plan, state)
        self.job = job = self.executor.job
        self._secrets = secrets
        self.result: Result | None = None
        self.user_error: BaseException | None = None
        """What the caller's own iterable, sink or callback raised."""
        self._budget = budget
        self._reporter = Reporter(job, scope.observers)
        self._commits_in_thread = on_event_loop and self.engine.threaded
        self._commit: Commit | None = None
        self._aborted: Outcome | None = None
        self._reporting: Result | None = None
        self._interruptions = 0
        self._lock = threading.RLock()
        self._in_user_code = False
        self.delivery: Delivery | None = None
        if job.deliveries is not None:
            from cuprum._io import delivery

            self.delivery = delivery.Delivery(job, job.deliveries, settings, routes.writers)
        self.feeder: Feeder | None = None
        if job.feed is not None and not (settings.input is None and settings.stdin is not None):
            if settings.input is None or isinstance(settings.input, bytes):
                job.feed.put(settings.input or b"")
                job.feed.end()
            else:
                from cuprum._io import input

                self.feeder = input.Feeder(job, job.feed, settings, self._fail)

    @property
    def narrator(self) -> Narrator:
        return Narrator(self.job, self.settings, self._secrets)

    def submit(self) -> None:
        if self._budget is not None:
            self._budget._followers().add(self.executor.request)
        try:
            self.executor.submit()
        except (OSError, RuntimeError) as error:  # No descriptor or thread for the supervisor.
            self.executor.refuse(error)

    # Waiting

    def run(self) -> Steps[None]:
        """Submit the run and see it through."""
        return guarded(self._submit_and_wait(), self.interrupt, self.conclusion)

    def _submit_and_wait(self) -> Steps[None]:
        self.submit()
        again = None  # The engine rings as soon as there is anything to do.
        while self.result is None:
            yield again
            again = self.poll()

    def conclusion(self) -> Steps[None]:
        while True:
            again = self.poll()
            if self.result is not None:
                return
            yield again

    def until(self, condition: Callable[[], object], deadline: int | None = None) -> Steps[bool]:
        """Whether the condition came about before the run's result and the deadline."""
        while True:
            again = self.poll()
            over = self.result is not None
            if condition():
                return True
            if over or (deadline is not None and self.engine.now() >= deadline):
                return False
            yield soonest(again, deadline)

    def error(self) -> BaseException | None:
        """What the finished run should raise."""
        assert self.result is not None
        if self.user_error is not None:
            return self.user_error
        if self.job.crashed:
            return self.job.fault
        unchecked = self.result.outcome is Outcome.FAILED and not self.settings.check
        if unchecked and self.result.failed_stage is not None:
            return None
        return self.narrator.error_for(self.result)

    def checked_result(self) -> Result:
        assert self.result is not None
        if not self.result.ok and (error := self.error()) is not None:
            raise error
        return self.result

    # Ending it

    def interrupt(self, interruption: BaseException) -> None:
        if self.engine.orphaned:
            return
        number = signal_for(interruption)
        typed = number is not None and not isinstance(interruption, Interrupted)
        if typed and self.settings.terminal and _owns_the_keyboard():
            number = 0
        self._interruptions += 1
        self.executor.request(partial(events.Cancelled, signal=number))
        if self._interruptions > 1 and self.delivery is not None:
            self.delivery.abandon()  # It may be a stuck sink that the caller is trying to escape.
        if isinstance(interruption, GeneratorExit):
            from cuprum._live.callbacks import conclude_when_done

            conclude_when_done(self)

    def abort(self, cause: Outcome) -> None:
        self._aborted = self._aborted or cause
        self.executor.request(partial(events.Aborted, cause=cause))

    def _fail(self, error: Exception) -> None:
        if self.result is None:
            self.user_error = self.user_error or error
            self.abort(Outcome.FAILED)

    # The work

    def poll(self) -> int | None:
        """Do what is due, and say when to come back if no wakeup rings."""
        if self.result is not None:
            return None
        if self.engine.orphaned:
            raise RuntimeError("this run belongs to the process that we were forked from")
        if not self._lock.acquire(False):
            return self.engine.now() + RETRY
        try:
            done = self.job.done  # Read first: nothing more is queued once it is set.
            # A callback may wait on its own process, and must not be called from within itself.
            tasks = self.job.notices or self.delivery or self.feeder
            again = self._serve() if tasks and not self._in_user_code else None
            if done and again is None and self.result is None:
                self._conclude()
            return again
        finally:
            self._lock.release()

    def _serve(self) -> int | None:
        try:
            self._in_user_code = True
            while self.job.notices:
                self._reporter.notice(self.job.notices.popleft())
            wait = self._deliver(self.delivery) if self.delivery else None
            if self.feeder is not None and self.feeder.step():
                wait = 0
            return None if wait is None else self.engine.now() + wait
        finally:
            self._in_user_code = False

    def _deliver(self, delivery: "Delivery") -> int | None:
        from cuprum._io.delivery import Progress

        try:
            progress = delivery.step()
        except Exception as error:
            self._fail(error)
        else:
            if progress is Progress.DONE:
                return None
            if progress is Progress.MORE:
                return 0
            if progress is Progress.LINE_TOO_LONG:
                self.abort(Outcome.OUTPUT_LIMIT)
            elif self._interruptions and self.job.done:
                self._aborted = self._aborted or Outcome.CANCELLED
            else:
                return RETRY
        delivery.abandon()
        return 0

    def _conclude(self) -> None:
        job = self.job
        if self._reporting is not None:
            self.result = self._reporting
            return
        if job.crashed:
            self._aborted = Outcome.FAILED
        if job.files and not self._settle_files():
            return
        if self._budget is not None:
            self._budget._followers().discard(self.executor.request)
        self.feeder = None  # It refers back to us, and so would keep the result alive.
        judged = verdict(job.state, self._requests())
        result = record(job, self.settings, judged, self._started_at)
        last_event = self._reporter.last_event(result)  # Up to here, a Ctrl-C only means a retry.
        # Other threads see the result only after the observers; a callback of theirs, at once.
        self._reporting = result
        try:
            self._reporter.finished(result, last_event)
        finally:
            self.result = result
            if job.plan.live:  # Only then can anyone else be waiting for it.
                job.notify()

    def _requests(self) -> "list[events.Aborted | events.Cancelled]":
        aborted = [events.Aborted(0, self._aborted)] if self._aborted else []
        return [*aborted, *[events.Cancelled(0)] * self._interruptions]

    def _settle_files(self) -> bool:
        """False while a commit is still under way."""
        if self._commit is None:
            succeeded = verdict(self.job.state, self._requests()).outcome is Outcome.SUCCEEDED
            self._commit = Commit(self.job, succeeded, self._commits_in_thread)
        if not self._commit.finish():
            return False
        if self._commit.error is not None:
            self._fail(self._commit.error)
        return True


def _owns_the_keyboard() -> bool:
    """Whether a typed Ctrl-C goes to our process group, and so has reached the child as well."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
