"""Many runs, a few at a time."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import length_hint
from typing import Any, Unpack

from cuprum._command.command import Command, Pipeline, Target, commands_of
from cuprum._core import batch as core
from cuprum._core.state import Outcome
from cuprum._core.timeouts import soonest
from cuprum._engine.plan import FilePlan
from cuprum._engine.system import Callback
from cuprum._options.budget import innermost
from cuprum._options.checks import callback, count, flag
from cuprum._options.durations import Duration, nanoseconds
from cuprum._options.options import BlockingOptions
from cuprum._options.routing import route
from cuprum._options.settings import Settings
from cuprum._results.errors import BatchFailed, CuprumError, Interrupted
from cuprum._results.result import Batch, Result
from cuprum._run.finish import skipped
from cuprum._run.handle import RunHandle
from cuprum._run.waiting import Steps, drive_to_the_end
from cuprum._system.engines import current_engine


async def run_many(
    targets: Iterable[Target],
    *,
    limit: int | None = None,
    stop_on_failure: bool = True,
    stop_after: Duration = None,
    on_result: Callable[[int, Result], object] | None = None,
    progress: bool = False,
    **options: Unpack[BlockingOptions],
) -> Batch:
    """Run the targets, taken lazily, ``limit`` at a time (by default, one per usable CPU).

    After a failure (unless ``stop_on_failure=False``) or once ``stop_after`` has passed, no more
    are started, and those running finish. ``on_result(index, result)`` is called as each does.
    ``progress=True`` draws a tqdm bar. The options apply to each run, and with ``check=True`` a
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
    targets: Iterable[Target],
    *,
    limit: int | None = None,
    stop_on_failure: bool = True,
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
    """One batch, in the thread or task that called it, which is also the home of its runs."""

    def __init__(
        self,
        targets: Iterable[Target],
        limit: int | None,
        stop_on_failure: bool,
        stop_after: Duration,
        on_result: Callable[[int, Result], object] | None,
        progress: bool,
        options: Mapping[str, object],
        on_event_loop: bool,
    ) -> None:
        self.engine = current_engine()
        self.listeners: list[Callback] = []
        self._limit = _usable_cpus() if limit is None else count("limit", limit, 1)
        self._settings = Settings("run_many", options)
        self._routes = route(self._settings, live=False)
        self._refuse_what_cannot_be_shared()
        if on_result is not None:
            callback("on_result", on_result)
        self._on_result = on_result
        self._on_event_loop = on_event_loop
        self._budget = innermost.get()
        span = nanoseconds("stop_after", stop_after)
        stop_at = None if span is None else self.engine.now() + span
        self._tally = core.Tally(flag("stop_on_failure", stop_on_failure), stop_at)
        if isinstance(targets, str | Command | Pipeline) or not isinstance(targets, Iterable):
            raise TypeError(
                f"targets must be an iterable of commands, not {type(targets).__name__}"
            )
        if isinstance(targets, list | tuple):
            for target in targets:
                commands_of(target)
        self._targets = iter(targets)
        self._results: list[Result | None] = []
        self._running: dict[int, RunHandle] = {}
        self._due: deque[int] = deque()
        self._first_error: str | None = None
        self._bar = _progress_bar(targets) if flag("progress", progress) else None

    def _refuse_what_cannot_be_shared(self) -> None:
        if not isinstance(self._settings.input, bytes | None):
            raise TypeError(
                "input for a batch must be str or bytes: an iterator can feed one run only"
            )
        for name, output in self._routes.outputs.items():
            if isinstance(file := output.direct or output.writer, FilePlan) and not file.append:
                raise ValueError(f"each run would overwrite {name}; use File(path, append=True)")

    def steps(self) -> Steps[None]:
        try:
            yield from self._work()
        finally:
            if self._bar is not None:
                self._bar.close()

    def checked_batch(self) -> Batch:
        now = self.engine.now()
        rest = (skipped(commands_of(target), self._settings, now) for target in self._targets)
        batch = Batch((*filter(None, self._results), *rest), core.reason(self._tally))
        if self._settings.check and not batch.ok:
            raise self._failure(batch)
        return batch

    def _work(self) -> Steps[None]:
        more = True
        while more or self._running:
            again = self._collect()
            if more and len(self._running) < self._limit:
                more = self._start_next()
                yield self.engine.now()  # A spawn holds the event loop up, so give it a turn.
            elif self._running:
                yield again

    def _start_next(self) -> bool:
        if core.is_stopped(self._tally):
            return False
        try:
            commands = commands_of(next(self._targets))
        except StopIteration:
            return False
        self._collect()  # The iterable may have been slow, and a run may have failed meanwhile.
        now = self.engine.now()
        budget = self._budget._limit() if self._budget else None
        self._tally = core.before_start(self._tally, now, budget)
        if core.is_stopped(self._tally):
            self._results.append(skipped(commands, self._settings, now))
            return False
        index = len(self._results)
        self._results.append(None)
        self._running[index] = handle = RunHandle(
            commands, self._settings, self._routes, self._budget, on_event_loop=self._on_event_loop
        )
        handle.listeners.append(partial(self._notify, index))
        handle.submit()
        self._due.append(index)
        return True

    def _notify(self, index: int) -> None:
        self._due.append(index)
        for listener in tuple(self.listeners):
            listener()

    def _collect(self) -> int | None:
        come_back = None
        for index in dict.fromkeys(self._due.popleft() for _ in range(len(self._due))):
            if (handle := self._running.get(index)) is None:
                continue
            again = handle.poll()
            if handle.result is not None:
                self._finished(index, self._running.pop(index), handle.result)
            elif again is not None:
                self._due.append(index)
                come_back = soonest(again, come_back)
        return come_back

    def _finished(self, index: int, handle: RunHandle, result: Result) -> None:
        self._results[index] = result
        self._tally = core.after_run(self._tally, result.outcome, handle.run.state.fired)
        if not result.ok and (error := handle.error()) is not None:
            is_ordinary = isinstance(error, CuprumError) and not isinstance(error, Interrupted)
            if error is handle.handover.user_error or not is_ordinary:
                raise error
            self._first_error = self._first_error or f"target {index}: {error}"
        if self._bar is not None:
            self._bar.update()
        if self._on_result is not None:
            self._on_result(index, result)

    def interrupt(self, interruption: BaseException) -> None:
        for handle in self._running.values():
            handle.interrupt(interruption)

    def conclusion(self) -> Steps[None]:
        for handle in self._running.values():
            yield from handle.conclusion()

    def conclude_later(self) -> None:
        for handle in self._running.values():
            handle.conclude_later()

    def _failure(self, batch: Batch) -> BatchFailed:
        failures = batch.failures
        never = sum(result.outcome is Outcome.SKIPPED for result in batch.results)
        message = f"{len(failures)} of {len(batch.results)} runs failed"
        if never:
            message += f", and {never} never started (reason: {batch.reason})"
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
