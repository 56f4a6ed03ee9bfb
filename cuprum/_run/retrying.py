"""A call with ``retry``: one run after another, until one succeeds or is not worth repeating.

Each of those runs is an *attempt*. ``Retrying`` decides whether and when to make the next one. The
second half of the file sees to it that every attempt gets the same input as the first.
"""

import os
import stat
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from cuprum._core.verdict import may_retry, retry_time, retry_wait, unconfirmed_stages
from cuprum._engine.plan import FilePlan, Plan, Route, remote_mark
from cuprum._host import signals
from cuprum._options.checks import nanoseconds
from cuprum._options.destinations import (
    is_fifo,
    is_own_stream,
    status_behind,
)
from cuprum._options.routing import Routes
from cuprum._options.settings import Settings
from cuprum._results.result import Result
from cuprum._run.invocation import Invocation
from cuprum._run.launcher import Launcher
from cuprum._run.observers import log_retry
from cuprum._run.planning import PlannedRun, plan_run
from cuprum._run.run import Run
from cuprum._run.waiting import Steps

CanStart: TypeAlias = Callable[[Plan], bool] | None
"""Says whether a later attempt may start now. With it, a batch delays an attempt until it has
descriptors to spare."""
_LONGEST_SLEEP = 100_000_000
"""Between attempts we poll this often, in nanoseconds, for changes that do not wake us."""


class Retrying(Invocation):
    """A call that makes a new ``Run`` for each attempt, and ends with the last attempt's result.

    Only the thread or task that made the call uses it, and runs each attempt's callbacks in turn.
    """

    def __init__(self, planned: PlannedRun, on_event_loop: bool, can_start: CanStart) -> None:
        self._request = request = planned.request
        assert request.settings.retry is not None
        self._retry = request.settings.retry
        self._rewinds = rewinds_for(planned.plan, request.settings, planned.routes)
        self._can_start = can_start
        self._run = run = Run(planned, on_event_loop=on_event_loop, will_retry=self._will_retry)
        """The latest attempt. If the caller is interrupted, it is the last."""
        self.engine, self.listeners, self.view = run.engine, run.listeners, run.view
        self._failed: tuple[Result, ...] = ()
        """The results of the attempts that have failed and are being retried."""
        self._due: int | None = None
        """The time of the next attempt, while we wait for it."""
        self._is_stopped = False
        self._wants_another: bool | None = None
        """Whether another attempt is to follow the latest one. It is None until we have decided."""

    def begin(self) -> None:
        self._run.begin()

    def poll(self) -> int | None:
        if self.result is not None:
            return None
        again = self._run.poll()
        if (result := self._run.result) is None:
            return again
        if self._is_stopped or not self._will_retry(result):
            self.result = result
            return None
        if self._due is None:
            self._failed += (replace(result, earlier=()),)
            self._due = self.engine.now() + (wait := self._next_wait())
            log_retry(self._run.view, result, self._retry.attempts, wait)
        return self._try_again_when_due(self._due)

    def _next_wait(self) -> int:
        """How many nanoseconds to wait before the next attempt, with the jitter applied."""
        retry = self._retry
        # The ``random`` module would disturb a sequence that the user's program has seeded, and
        # programs with the same seed would all try again at the same moment.
        chance = int.from_bytes(os.urandom(4)) / 2**32
        backoff = nanoseconds("backoff", retry.backoff) or 0
        longest = nanoseconds("max_backoff", retry.max_backoff)
        return retry_wait(len(self._failed), backoff, longest, retry.jitter * chance)

    def _will_retry(self, result: Result) -> bool:
        """Decide whether another attempt is to follow the one that has this result.

        A run that has held its output back in a spool asks this before it ends, to learn whether to
        deliver that output or discard it. ``poll`` then asks again. We remember the answer, so that
        the two agree and the user's ``when`` is called only once for each attempt.
        """
        run, when = self._run, self._retry.when
        if self._wants_another is None:
            self._wants_another = False  # This stands if ``when`` raises.
            if may_retry(run.state, result.outcome) and run.user_code.error is None:
                self._wants_another = not self._is_stopped and (when is None or bool(when(result)))
        return self._wants_another

    def _try_again_when_due(self, due: int) -> int:
        """Start the next attempt if its time has come. Return when to poll again."""
        now, budget = self.engine.now(), self._request.budget
        due = retry_time(due, budget.deadline() if budget else None)
        if now < due and signals.signal_for_this_thread() is None:
            # Nothing wakes us if the budget is resumed or the program gets a stop signal, so we
            # poll. After such a signal we skip the wait, and the new run then refuses to start.
            return min(due, now + _LONGEST_SLEEP) if self.engine.threaded else due
        if self._can_start is not None and not self._can_start(self._run.plan):
            return now + _LONGEST_SLEEP
        for rewind in self._rewinds:
            rewind()
        # The routes stay, so that a relative path means the same file even after a ``chdir``.
        last, request = self._run, self._request._replace(routes=self._run.planned.routes)
        planned = plan_run(request, attempt=len(self._failed) + 1)
        # A *mark* is the id by which a stage's processes can be found. If remote processes of
        # earlier attempts may still be running, the next attempt stops them by their marks before
        # it starts.
        marks = [remote_mark(last.plan.run_id, stage) for stage in unconfirmed_stages(last.state)]
        was_lost = any(stage.remote.lost for stage in last.state.stages if stage.remote)
        all_marks = (*last.plan.earlier_marks, *marks)
        plan = planned.plan._replace(earlier_marks=all_marks, lost_a_connection=was_lost)
        launcher = Launcher(planned._replace(plan=plan), last.on_event_loop, self.listeners)
        self._run = Run(launcher, earlier=self._failed, will_retry=self._will_retry)
        self.view = self._run.view
        self._due = self._wants_another = None
        self._run.begin()
        return now

    def error(self) -> BaseException | None:
        return self._run.error()

    def interrupt(self, interruption: BaseException) -> None:
        self._run.interrupt(interruption)

    def stop(self) -> None:
        """Stop this attempt, and make no other. Between attempts, the failed one is the last."""
        self._is_stopped = True
        self._run.stop()
        self._run.notify()  # Stopping a run that has ended wakes nobody.

    def until_stopped(self) -> Steps[None]:
        yield from self._run.until_stopped()
        self.result = self._run.result

    def conclude_later(self) -> None:
        self._run.conclude_later()

    @property
    def holds_descriptors(self) -> bool:
        return self._run.holds_descriptors


# Giving every attempt the same input
#
# A failed attempt may have used up some of its input. The attempt that succeeded would then get
# only the rest, and its result would be ok all the same. So we rewind the files that can be
# rewound, and refuse ``retry`` for input that can be read only once.

if sys.platform != "win32":
    import fcntl

Rewind = Callable[[], object]


def rewinds_for(plan: Plan, settings: Settings, routes: Routes) -> list[Rewind]:
    """Return the calls that put a run's files back as they are now, before another attempt.

    Raise ValueError if the run has input that a second attempt could not read again.
    """
    # A pipe or an iterator can be read only once.
    if isinstance(stdin := routes.stdin, FilePlan):
        is_repeatable = not is_fifo(stdin)
    elif stdin is None:
        is_repeatable = isinstance(settings.input, bytes | None)
    else:
        # With terminal=True a run inherits stdin without having asked for any input. Each attempt
        # can simply inherit it again.
        is_repeatable = stdin.route is Route.DEVNULL or settings.stdin is None
    if not is_repeatable:
        raise ValueError(
            "retry needs input that can be read again: text, bytes, a list, or a file's Path"
        )
    if settings.retry is None or settings.retry.attempts == 1:
        return []
    # The child may read or write the files in ``pass_fds``.
    rewinds: list[Rewind] = []
    for descriptor in {each for stage in plan.stages for each in stage.descriptors if each > 2}:
        status = status_behind(descriptor)
        # The program's own streams and files in append mode are logs, which keep every attempt.
        if status is None or is_own_stream(descriptor) or _flags(descriptor) & os.O_APPEND:
            continue
        if stat.S_ISFIFO(status.st_mode):
            raise ValueError(
                f"retry cannot undo what an attempt does to the pipe {descriptor} in pass_fds; "
                "pass a file, or use as_file"
            )
        if stat.S_ISREG(status.st_mode):
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            rewinds.append(partial(os.lseek, descriptor, position, os.SEEK_SET))
            # Also remove what a failed attempt has added to the end of the file, but only if the
            # file is write-only. One that is also read may be a lock or a database.
            if position == status.st_size and _flags(descriptor) & os.O_WRONLY:
                rewinds.append(partial(os.ftruncate, descriptor, position))
    return rewinds


def _flags(descriptor: int) -> int:
    """The flags with which the descriptor was opened. Windows has no ``pass_fds`` to ask about."""
    assert sys.platform != "win32"
    return fcntl.fcntl(descriptor, fcntl.F_GETFL)
