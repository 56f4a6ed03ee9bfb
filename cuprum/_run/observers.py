"""Tells observers and the log what became of a run. Both are user code, so never the supervisor."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cuprum._command.display import describe, escape
from cuprum._core.state import Outcome, PipePhase
from cuprum._engine.shared import Happening, Notice, SharedRun
from cuprum._results.result import Result

if TYPE_CHECKING:
    from logging import Logger

    from cuprum._results.events import Event

_DEBUG, _WARNING, _ERROR = 10, 30, 40
_logger: "Logger | None" = None


def _log_wanted(level: int) -> "Logger | None":
    global _logger
    if _logger is None:
        if "logging" not in sys.modules:
            return None  # Then nobody has configured it, and we save the import.
        import logging

        _logger = logging.getLogger("cuprum")
        _logger.addHandler(logging.NullHandler())
    return _logger if _logger.isEnabledFor(level) else None


def wants_notices(observers: Sequence[object]) -> bool:
    return bool(observers) or _log_wanted(_DEBUG) is not None


class Reporter:
    def __init__(self, job: SharedRun, observers: "Sequence[Callable[[Event], object]]") -> None:
        self._job = job
        self._observers = observers

    def notice(self, notice: Notice) -> None:
        what, at, stage, pid, value = notice
        if what is Happening.STARTED:
            self._log(_DEBUG, f"started stage {(stage or 0) + 1} as pid {pid}")
        if not self._observers:
            return
        from cuprum._results import events

        plan = self._job.plan
        if stage is None or what is Happening.SIGNALLED:
            self._publish(events.Signalled(plan.run_id, at / 1e9, stage, pid, value or 0))
        elif what is Happening.STARTED:
            self._publish(
                events.Started(plan.run_id, at / 1e9, stage, pid, plan.stages[stage].shown)
            )
        else:
            self._publish(events.Exited(plan.run_id, at / 1e9, stage, pid, value))

    def last_event(self, result: Result) -> "Event | None":
        if not self._observers:
            return None
        from cuprum._results.events import Finished

        return Finished(self._job.plan.run_id, self._job.finished_at / 1e9, result)

    def finished(self, result: Result, last_event: "Event | None") -> None:
        try:
            if _log_wanted(_WARNING):
                for warning in self._warnings(result):
                    self._log(_WARNING, warning)
            if self._job.plan.observed:
                ending = f"{result.outcome.name}, code {result.returncode}, {result.duration:.3f}s"
                self._log(_DEBUG, f"finished: {ending}")
        finally:
            if last_event is not None:
                self._publish(last_event)

    def _warnings(self, result: Result) -> list[str]:
        state, warnings = self._job.state, []
        killed = [stage.pid for stage in state.stages if stage.killed] + sorted(state.tree.killed)
        if killed:
            warnings.append(f"did not stop when asked; escalated to SIGKILL for pids {killed}")
        if result.survivors:
            warnings.append(f"left survivors, not confirmed dead: pids {list(result.survivors)}")
        if PipePhase.CUT in state.outputs:
            warnings.append("had a pipe closed before its end, so its output may be truncated")
        if result.outcome is Outcome.CANCELLED:
            warnings.append("was abandoned: its caller was cancelled before it ended")
        if result.late:
            after = "its deadline" if state.overran else "its waiter had given up"
            warnings.append(f"completed late, after {after}: {result.outcome.name}")
        if self._job.fault is not None:
            warnings.append(f"met an error in its supervision: {escape(repr(self._job.fault))}")
        return warnings

    def _publish(self, event: "Event", first: int = 0) -> None:
        for number, observer in enumerate(self._observers[first:], first):
            try:
                observer(event)
            except Exception as error:
                self._log(_ERROR, f"has an observer that failed on {type(event).__name__}", error)
            except BaseException:  # Ctrl-C in one observer must not cost the others their event.
                self._publish(event, number + 1)
                raise

    def _log(self, level: int, what: str, error: Exception | None = None) -> None:
        if logger := _log_wanted(level):
            plan = self._job.plan
            command = describe([stage.shown for stage in plan.stages])
            extra = {"run_id": plan.run_id}
            logger.log(level, "[%s] %s %s", plan.run_id, command, what, extra=extra, exc_info=error)
