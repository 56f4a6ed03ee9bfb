"""Turns a run that went wrong into its error."""

import errno
import os
from dataclasses import replace

from cuprum._command.display import describe, escape
from cuprum._command.secrets import mask
from cuprum._core.state import Outcome
from cuprum._core.timeouts import Clock
from cuprum._core.verdict import is_half_written
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import CannotStart, Obstacle
from cuprum._results import errors
from cuprum._results.messages import ending, message, seconds, signal_name, size, stage_name
from cuprum._results.result import Result
from cuprum._results.tree_lines import tree_lines

_BY_OBSTACLE = {
    Obstacle.NOT_FOUND: errors.ProgramNotFound,
    Obstacle.NOT_EXECUTABLE: errors.ProgramNotExecutable,
    Obstacle.NOT_ALLOWED: errors.ProgramNotAllowed,
}
_BY_ERRNO: dict[int | None, type[errors.SpawnError]] = {
    errno.ENOENT: errors.PathNotFound,
    errno.EACCES: errors.PathNotPermitted,
    errno.EPERM: errors.PathNotPermitted,
    errno.ENOTDIR: errors.PathNotADirectory,
    errno.EISDIR: errors.PathIsADirectory,
}


def error_for(run: SharedRun, result: Result) -> BaseException | None:
    if result.outcome is Outcome.TIMED_OUT:
        return _timed_out(run, result)
    if result.outcome is Outcome.RESOURCE_LIMIT:
        return _limit_exceeded(run, result)
    if result.outcome is Outcome.SPAWN_FAILED:
        return _spawn_failed(run, result)
    if result.outcome is Outcome.OUTPUT_LIMIT:
        return too_much_output(run, result)
    if run.state.failed_stage in run.launch.functions:
        return run.launch.functions[run.state.failed_stage].error
    if result.failed_stage is not None:
        return _failed(run, result, result.failed_stage)
    half_written = run.left_a_writer or is_half_written(run.state)
    return run.fault or (_half_written(run, result) if half_written else None)


def interrupted(run: SharedRun, result: Result, signal: int) -> errors.Interrupted:
    what = f"was interrupted, since this process got {signal_name(signal)}"
    return errors.Interrupted(message(run, what, result), result=result, signal=signal)


def _half_written(run: SharedRun, result: Result) -> errors.CuprumError:
    paths = " and ".join(repr(file.path) for file in run.plan.files if file.atomic)
    what = (
        f"ended while a background job still had its output open, so {escape(paths)} was not "
        "replaced; have the command wait for the job, redirect the job's output, or raise drain"
    )
    return errors.CuprumError(message(run, what, result), result=result)


def stopped_too_soon(run: SharedRun, result: Result) -> errors.CuprumError:
    paths = " and ".join(repr(file.path) for file in run.plan.files if file.atomic)
    loss = f"{escape(paths)} was not replaced" if paths else "its output is incomplete"
    what = f"was still running when its block ended, so {loss}; wait for it inside the block"
    return errors.CuprumError(message(run, what, result), result=result)


def too_much_output(run: SharedRun, result: Result) -> errors.OutputLimitExceeded:
    limit, kind = run.plan.max_output, errors.OutputLimitExceeded
    advice = "pass keep=Keep(head=..., tail=...) to run on and keep the two ends"
    if isinstance(run.fault, MemoryError):
        kept = size(sum(len(part) for capture in run.captures for part in capture.ends()))
        what = f"could not be captured: out of memory after {kept}; use a file, or {advice}"
        kind = errors.OutOfMemory
    elif run.plan.keep is None and result.dropped:
        what = f"wrote more than max_output={limit} bytes; raise max_output, or {advice}"
    else:
        what = f"wrote a line longer than max_output={limit}, which keep does not lift"
    return kind(message(run, what, result), result=result)


def _failed(run: SharedRun, result: Result, index: int) -> errors.CommandFailed:
    what, argv = ending(result.returncode), result.stages[index].argv
    if len(result.stages) > 1:
        what = f"failed: {stage_name(run.plan, index)}, {describe([argv])}, {what}"
    return errors.CommandFailed(
        message(run, what, result), result=result, cmd=list(argv), returncode=result.returncode
    )


def _timed_out(run: SharedRun, result: Result) -> errors.TimeoutExpired:
    assert run.state.payload is not None
    clock, length, _ = run.state.payload.limit
    what = {
        Clock.TIMEOUT: f"timed out after {seconds(length)}",
        Clock.IDLE: f"timed out after {seconds(length)} idle, with no progress",
        Clock.BUDGET: f"timed out: the budget of {seconds(length)} ran out",
    }[clock]
    return errors.TimeoutExpired(
        message(run, what, result, tree_lines(result.tree)),
        result=result,
        cmd=list(result.stages[0].argv),
        timeout=length / 1e9,
        clock=clock.value,
    )


def _limit_exceeded(run: SharedRun, result: Result) -> errors.LimitExceeded:
    assert run.state.exceeded is not None
    limit, allowed, used = run.state.exceeded
    what = {
        "memory": f"used {size(used)} of memory, over its limit of {size(allowed)}",
        "cpu_time": f"used {seconds(round(used, -6))} of CPU, over its limit of {seconds(allowed)}",
        "processes": f"had {used} processes at once, over its limit of {allowed}",
    }[limit]
    if any(stage.killed for stage in result.stages):
        what += ", and was killed"
    # The usual notes on stages would say that they ignored a signal, but they were given no grace.
    stages = tuple(replace(stage, terminated=False, killed=False) for stage in result.stages)
    text = message(run, what, replace(result, stages=stages), tree_lines(result.tree, limit))
    in_its_unit = used / 1e9 if limit == "cpu_time" else used
    return errors.LimitExceeded(text, result=result, limit=limit, used=in_its_unit)


def _spawn_failed(run: SharedRun, result: Result) -> BaseException | None:
    cause = run.launch.error
    if isinstance(cause, OSError):
        reason = cause.strerror or str(cause)
        if cause.errno == errno.EMFILE:
            reason += "; raise the limit (ulimit -n), or run fewer at once"
        cause = CannotStart(Obstacle.OTHER, reason, cause.errno, None)
    if not isinstance(cause, CannotStart):
        return cause
    where = f"{stage_name(run.plan, result.failed_stage or 0)}: " if len(result.stages) > 1 else ""
    reason = escape(mask(str(cause), frozenset(run.plan.secrets)))
    kind = _BY_OBSTACLE.get(cause.obstacle) or _BY_ERRNO.get(cause.errno, errors.SpawnError)
    return kind(
        message(run, f"could not start: {where}{reason}", result),
        result=result,
        errno=cause.errno,
        strerror=cause.errno and os.strerror(cause.errno),
        filename=cause.path,
    )
