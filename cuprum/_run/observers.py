"""Tells observers and the log what became of a run. Both are user code, so never the supervisor."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from operator import call, length_hint
from typing import Any

from cuprum._command.display import escape
from cuprum._core.state import Outcome, PipePhase
from cuprum._engine.shared import Happening, Notice, SharedRun
from cuprum._engine.system import Callback
from cuprum._host.interrupts import is_interruption
from cuprum._results import events
from cuprum._results.messages import command_of, masked, search_failure, size
from cuprum._results.result import Result

_DEBUG, _WARNING, _ERROR = 10, 30, 40


def wants_notices(observers: Sequence[object]) -> bool:
    return bool(observers) or _logger_for(_DEBUG) is not None


def _logger_for(level: int) -> Any:
    # If nobody has imported logging, then nobody has configured it.
    if not hasattr(sys.modules.get("logging"), "NullHandler"):
        return None
    return _logger() if _logger().isEnabledFor(level) else None


@cache
def _logger() -> Any:
    logger = sys.modules["logging"].getLogger("cuprum")
    logger.addHandler(sys.modules["logging"].NullHandler())
    return logger


class Observers:
    """Those of one run, with the log. For the run's home.

    Each hears of each event exactly once, wherever an exception interrupts us. The calls for an
    event are kept in an iterator, and ``map`` takes one out and makes it with no bytecode between.
    """

    def __init__(self, run: SharedRun, observers: Sequence[Callable[[events.Event], object]]):
        self._run = run
        self._observers = observers
        self._calls: dict[int, Iterator[Callback]] = {}
        """By the number of the notice. The last event comes after the last notice."""
        self._published = 0

    def publish_notices(self) -> None:
        while (number := self._published) < len(self._run.notices):
            self._publish(number, self._for_notice(self._run.notices[number]))
            self._published = max(self._published, number + 1)

    def publish_result(self, result: Result) -> None:
        self.publish_notices()
        run, logs = self._run, []
        if _logger_for(_WARNING):
            logs += [partial(self._log, _WARNING, each) for each in _warnings(run, result)]
        if run.plan.observed:
            ending = f"{result.outcome.name}, code {result.returncode}, {result.duration:.3f}s"
            usage = result.usage
            if usage.cpu_time is not None:
                ending += f", {usage.cpu_time:.3f}s of CPU"
            if usage.peak_memory is not None:
                ending += f", {size(usage.peak_memory)} at most"
            logs.append(partial(self._log, _DEBUG, f"finished: {ending}", **vars(usage)))
        if logs:
            event = events.Finished(run.plan.run_id, run.finished_at / 1e9, result)
            self._publish(len(run.notices), [*logs, *self._for_event(event)])

    def _publish(self, number: int, wanted: list[Callback]) -> None:
        calls = self._calls.setdefault(number, iter(wanted))
        while length_hint(calls):
            try:
                deque(map(call, calls), maxlen=0)
            except Exception as error:
                if is_interruption(error):
                    raise
                failed = wanted[len(wanted) - length_hint(calls) - 1]
                event = type(getattr(failed, "args", [None])[0]).__name__
                self._log(_ERROR, f"has an observer that failed on {event}", error)

    def _for_notice(self, notice: Notice) -> list[Callback]:
        what, at, stage, pid, value = notice
        plan = self._run.plan
        if stage is None or what is Happening.SIGNALLED:
            return self._for_event(events.Signalled(plan.run_id, at / 1e9, stage, pid, value or 0))
        if what is Happening.EXITED:
            return self._for_event(events.Exited(plan.run_id, at / 1e9, stage, pid, value))
        started = events.Started(plan.run_id, at / 1e9, stage, pid, plan.stages[stage].shown)
        log = partial(self._log, _DEBUG, f"started stage {stage + 1} as pid {pid}")
        return [log, *self._for_event(started)]

    def _for_event(self, event: events.Event) -> list[Callback]:
        return [partial(observer, event) for observer in self._observers]

    def _log(self, level: int, what: str, error: Exception | None = None, **fields: object) -> None:
        if logger := _logger_for(level):
            plan = self._run.plan
            words = plan.run_id, command_of(plan), masked(plan, what)
            fields.update(run_id=plan.run_id, label=plan.label and escape(plan.label))
            logger.log(level, "[%s] %s %s", *words, extra=fields, exc_info=error)


def _warnings(run: SharedRun, result: Result) -> Iterator[str]:
    state = run.state
    killed = [stage.pid for stage in state.stages if stage.killed] + sorted(state.tree.killed)
    if state.exceeded is not None:
        yield f"passed its limit on {state.exceeded.limit}; sent SIGKILL to pids {killed}"
    elif killed:
        yield f"did not stop when asked; escalated to SIGKILL for pids {killed}"
    if result.survivors:
        yield f"left survivors, not confirmed dead: pids {list(result.survivors)}"
    if result.leftovers:
        pids = list(result.leftovers)
        yield f"left background jobs, which were stopped: pids {pids}; leftovers='keep' keeps them"
    if result.search_failed:
        yield search_failure(run)
    if PipePhase.CUT in state.outputs:
        yield "had a pipe closed before its end, so its output may be truncated"
    if result.outcome is Outcome.CANCELLED:
        yield "was abandoned: its caller was cancelled before it ended"
    if result.late:
        after = "its deadline" if state.overran else "its waiter had given up"
        yield f"completed late, after {after}: {result.outcome.name}"
    if run.fault is not None:
        yield f"met an error in its supervision: {escape(repr(run.fault))}"
