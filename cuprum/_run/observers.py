"""Reports what happens in a run to the user's observers, and to the ``cuprum`` logger.

An *observer* is a function given to ``scope(observe=...)``. Observers and log handlers are both the
user's code, so these functions are called on the caller's side and never by the supervisor.

``is_standard`` says that a run is a call of ``cuprum.subprocess``, which is logged more sparingly.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

from cuprum._command.display import escape
from cuprum._core.state import Outcome, PipePhase
from cuprum._engine.shared import ProcessEvent, ProcessEventKind
from cuprum._results import events
from cuprum._results.messages import (
    RunView,
    command_of,
    ending,
    masked,
    search_failure,
    seconds,
    size,
    timing_out,
)
from cuprum._results.result import Result

Observers: TypeAlias = Sequence[Callable[[events.Event], object]]

# These are the levels of ``logging``. We never import that module, to keep our own import fast.
_DEBUG, _WARNING, _ERROR = 10, 30, 40


def wants_process_events(observers: Observers, is_standard: bool) -> bool:
    """Whether an observer or the debug log wants to hear of each spawn, signal and exit."""
    return bool(observers) or _logger_for(_DEBUG, is_standard) is not None


def logs_warnings() -> bool:
    return _logger_for(_WARNING, False) is not None


def publish_process_event(run: RunView, notice: ProcessEvent, observers: Observers) -> None:
    """Turn the supervisor's note of a spawn, signal or exit into a public event, and send it."""
    what, at, stage, pid, value = notice
    run_id, time = run.plan.run_id, at / 1e9
    event: events.Event
    if stage is None or what is ProcessEventKind.SIGNALLED:
        event = events.Signalled(run_id, time, stage, pid, value or 0)
    elif what is ProcessEventKind.EXITED:
        event = events.Exited(run_id, time, stage, pid, value)
    else:
        event = events.Started(run_id, time, stage, pid, run.plan.stages[stage].shown)
        _log(run, _DEBUG, f"started stage {stage + 1} as pid {pid}")
    _publish(run, event, observers)


def publish_result(run: RunView, result: Result, observers: Observers) -> None:
    """Log any warnings about a run that has ended, and send its ``Finished`` event."""
    for warning in _warnings(run, result):
        _log(run, _WARNING, warning)
    if run.plan.observed:
        summary = f"{result.outcome.name}, code {result.returncode}, {result.duration:.3f}s"
        usage = result.usage
        if usage.cpu_time is not None:
            summary += f", {usage.cpu_time:.3f}s of CPU"
        if usage.peak_memory is not None:
            summary += f", {size(usage.peak_memory)} at most"
        _log(run, _DEBUG, f"finished: {summary}", **vars(usage))
        finished = events.Finished(run.plan.run_id, run.shared.finished_at / 1e9, result)
        _publish(run, finished, observers)


def log_retry(run: RunView, result: Result, attempts: int, wait: int) -> None:
    """Log that the attempt with this result is followed by another, in ``wait`` nanoseconds."""
    how = "timed out" if result.outcome is Outcome.TIMED_OUT else ending(result.returncode)
    attempt = f"attempt {len(result.earlier) + 1} of {attempts}"
    _log(run, _WARNING, f"will be tried again in {seconds(round(wait, -6))}: {attempt} {how}")


def _publish(run: RunView, event: events.Event, observers: Observers) -> None:
    """Call each observer. One that fails is logged, and harms neither the run nor the others."""
    for observer in observers:
        try:
            observer(event)
        except Exception as error:
            _log(run, _ERROR, f"has an observer that failed on {type(event).__name__}", error)


def _log(
    run: RunView, level: int, what: str, error: Exception | None = None, **fields: object
) -> None:
    if logger := _logger_for(level, run.plan.stages[0].is_subprocess_call):
        fields.update(run_id=run.plan.run_id, label=run.label and escape(run.label))
        words = run.plan.run_id, command_of(run), masked(run, what)
        logger.log(level, "[%s] %s %s", *words, extra=fields, exc_info=error)


def _logger_for(level: int, is_standard: bool) -> Any:
    """Return our logger, or None if a record of that level is not wanted."""
    # If the user's program has not imported ``logging``, it cannot have configured it. We test for
    # an attribute, since another thread may be in the middle of that import.
    if not hasattr(sys.modules.get("logging"), "NullHandler"):
        return None
    logger = _logger()
    if not logger.isEnabledFor(level):
        return None
    # The standard ``subprocess`` logs nothing, and a program that moves from it may print all that
    # reaches the root logger. So its calls are logged only if our own logger has been set up.
    null_handler = sys.modules["logging"].NullHandler
    is_set_up = logger.level or any(type(each) is not null_handler for each in logger.handlers)
    return logger if is_set_up or not is_standard else None


@cache
def _logger() -> Any:
    logger = sys.modules["logging"].getLogger("cuprum")
    logger.addHandler(sys.modules["logging"].NullHandler())
    return logger


def _warnings(run: RunView, result: Result) -> Iterator[str]:
    """Yield a message for each thing about the run's end that deserves a warning in the log."""
    state = run.state
    killed = [stage.pid for stage in state.stages if stage.killed and stage.pid]
    killed += sorted(state.tree.killed)
    if result.outcome is Outcome.TIMED_OUT and state.payload is not None:
        yield timing_out(state.payload.limit)
    if state.exceeded is not None:
        yield f"passed its limit on {state.exceeded.limit}; sent SIGKILL to pids {killed}"
    elif killed:
        yield f"did not stop when asked; escalated to SIGKILL for pids {killed}"
    if result.survivors:
        yield f"left survivors, not confirmed dead: pids {list(result.survivors)}"
    if result.leftovers:
        yield f"left background jobs, which were stopped: pids {list(result.leftovers)}"
    if result.search_failed:
        yield search_failure(run)
    if PipePhase.CUT in state.outputs:
        yield "had a pipe closed before its end, so its output may be truncated"
    if result.outcome is Outcome.CANCELLED:
        yield "was abandoned: its caller was cancelled before it ended"
    if result.late:
        after = "its deadline" if state.overran else "its waiter had given up"
        yield f"completed late, after {after}: {result.outcome.name}"
    if run.shared.fault is not None:
        yield f"met an error in its supervision: {escape(repr(run.shared.fault))}"
