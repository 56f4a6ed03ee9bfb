"""Builds the exception for a run that went wrong.

``_core/verdict.py`` decides which of a run's problems is to be raised. This module picks the class
for that problem, fills in its attributes and says what happened. ``messages.py`` adds the parts
that all messages share.
"""

import errno
import os
import re
from contextlib import suppress
from dataclasses import replace

from cuprum._command.display import describe, escape
from cuprum._command.secrets import mask
from cuprum._core.cuts import Cut, cut_of_run
from cuprum._core.deadlines import Clock
from cuprum._core.state import StopReason
from cuprum._core.verdict import ErrorSource, lost_stage
from cuprum._engine.errors import CannotStart, CannotWrite, SpawnFailure
from cuprum._results import errors
from cuprum._results.messages import (
    RunView,
    command_of,
    ending,
    masked,
    message,
    quoted_client,
    quoted_output,
    seconds,
    signal_name,
    size,
    stage_name,
    timing_out,
    tree_lines,
)
from cuprum._results.result import ErrorRecord, Result

_BY_FAILURE = {
    SpawnFailure.NOT_FOUND: errors.ProgramNotFound,
    SpawnFailure.NOT_EXECUTABLE: errors.ProgramNotExecutable,
    SpawnFailure.NOT_ALLOWED: errors.ProgramNotAllowed,
}

_IF_MEANT = "if a reader such as head is meant to leave early"
_SIGNS_OF_A_BROKEN_PIPE = r"Broken pipe|EPIPE|curl: \(23\)"
"""What Python, node and curl print. Inside a script, we cannot see a reader leave."""

_WAYS_OUT = "Have the command wait for it, redirect its output, or raise drain"
_CUTS: dict[Cut | StopReason | None, tuple[str, str]] = {
    Cut.JOB: (
        "left a background job that still held its output, so that job was stopped",
        f"{_WAYS_OUT}; or say what is to become of jobs with leftovers='keep' or 'group'",
    ),
    Cut.PIPE: (
        "left a process that still held its output, so the output was closed early",
        _WAYS_OUT,
    ),
    StopReason.OUT_OF_GRACE: (
        "was still at work on its input when its block had ended and the grace had run out",
        "Call wait() inside the block to let it finish, or stop() to discard the rest",
    ),
    StopReason.END_OF_BLOCK: (
        "was still running when its block ended",
        "Read it or wait() for it inside the block, or call stop() to discard the rest",
    ),
    StopReason.INPUT_ABANDONED: (
        "did not get all its input: its writer was never closed, or was last used during an "
        "exception",
        "If you write in an except clause on purpose, call flush() after it",
    ),
    None: ("was stopped before the end of its output", "What was read of it is not the whole"),
}
"""The message for each *cut*, which is a way in which we ended a run's work before it was done.

Each entry says what happened, and then how to avoid it or to ask for it. ``Cut.PROCESS`` is looked
up by the reason for the stop, and the entry for None covers the reasons that are not listed.
"""


def error_for(run: RunView, result: Result, source: ErrorSource) -> BaseException | None:
    """Build the exception for the source of error that the core has picked.

    Return None for a source that is not handled here. ``Run._error_of`` deals with those itself,
    such as an exception from the user's code, which is raised as it is.
    """
    state = run.state
    match source:
        case ErrorSource.TIMEOUT:
            return _timed_out(run, result)
        case ErrorSource.RESOURCE_LIMIT:
            return _limit_exceeded(run, result)
        case ErrorSource.SPAWN:
            return _spawn_failed(run, result)
        case ErrorSource.OUTPUT_LIMIT:
            return too_much_output(run, result)
        case ErrorSource.CONNECTION:
            return _connection_failed(run, result, lost_stage(state) or 0)
        case ErrorSource.FUNCTION:
            return run.shared.launch.functions[state.failed_stage or 0].error
        case ErrorSource.EXIT_CODE:
            return _failed(run, result, state.failed_stage or 0)
        case ErrorSource.CUT if (cut := cut_of_run(state)) is not None:
            return cut_short(run, result, cut)
    return None


def record_of(run: RunView, result: Result, error: BaseException) -> ErrorRecord:
    """Turn an exception into the ``ErrorRecord`` that the run's result keeps.

    An error that we built for this result is taken apart, to be rebuilt on demand. Any other
    exception is kept as it is, beside a masked description that replaces it in a pickle.
    """
    attributes: dict[str, object] = {}
    if isinstance(error, OSError) and error.errno is not None:
        path = masked(run, error.filename) if isinstance(error.filename, str) else None
        reason = masked(run, str(error.strerror))
        attributes = {"errno": error.errno, "strerror": reason, "filename": path}
    if isinstance(error, errors.CuprumError) and error.result is result:
        attributes |= {name: value for name, value in vars(error).items() if name != "result"}
        return ErrorRecord(type(error), str(error), attributes)
    described = type(error).__name__
    with suppress(Exception):  # Its ``__str__`` is the user's code too.
        described += f": {escape(masked(run, str(error)))}"
    kind = OSError if attributes else errors.CuprumError
    return ErrorRecord(kind, f"{command_of(run)} was ended by {described}", attributes, error)


def interrupted(run: RunView, result: Result, signal: int) -> errors.Interrupted:
    what = f"was interrupted, since this process got {signal_name(signal)}"
    return errors.Interrupted(message(run, what, result), result=result, signal=signal)


def cut_short(run: RunView, result: Result, cut: Cut) -> errors.CuprumError:
    """The error for a run whose work we ended early. See ``_CUTS``.

    It must not be an ``EOFError``, which many readers of a file would take for the file's proper
    end.
    """
    key = run.state.stop_reason if cut is Cut.PROCESS else cut
    what, advice = _CUTS.get(key, _CUTS[None])
    if paths := " and ".join(repr(file.path) for file in run.plan.files if file.atomic):
        what += "" if result.ok else f", so {escape(paths)} was not replaced"
    text = message(run, what, result, f". {advice}.{quoted_output(run, result)}")
    return errors.CuprumError(text, result=result)


def stdout_dropped(count: int) -> ErrorRecord:
    """The error that ``Result.stdout`` raises if ``count`` unread bytes were dropped."""
    text = (
        f"{count} bytes of stdout were dropped, since nobody was reading them. Read it while the "
        "process runs, or pass keep=None to keep it all or keep=Keep(...) to keep only its ends."
    )
    return ErrorRecord(errors.OutputLimitExceeded, text, {})


def write_failed(run: RunView, result: Result, cause: CannotWrite) -> errors.CuprumError:
    reason = os.strerror(cause.errno)
    what = f"failed: its output could not be written to {escape(repr(cause.name))}: {reason}"
    text, kind = message(run, what, result), errors.for_errno(errors.WriteFailed, cause.errno)
    return kind(text, result=result, errno=cause.errno, strerror=reason, filename=cause.name)


def too_much_output(run: RunView, result: Result) -> errors.OutputLimitExceeded:
    """The error for output that outgrew our memory or ``max_output``, in all or in one line."""
    limit, kind = run.plan.max_output, errors.OutputLimitExceeded
    advice = "pass keep=Keep(head=..., tail=...) to run on and keep the two ends"
    if isinstance(run.shared.fault, MemoryError):
        kept = size(sum(len(part) for capture in run.shared.captures for part in capture.ends()))
        what = f"could not be captured: out of memory after {kept}; use a file, or {advice}"
        kind = errors.OutOfMemory
    elif run.plan.keep is None and result.dropped:
        what = f"wrote more than max_output={limit} bytes; raise max_output, or {advice}"
    else:
        what = f"wrote a line longer than max_output={limit}, which keep does not lift"
    return kind(message(run, what, result), result=result)


def _failed(run: RunView, result: Result, index: int) -> errors.CommandFailed:
    what, argv = ending(result.returncode), result.stages[index].argv
    if len(result.stages) > 1:
        what = f"failed: {stage_name(run.plan, index)}, {describe([argv])}, {what}"
    code, stage, quote = result.returncode, run.plan.stages[index], quoted_output(run, result)
    # Python, node and curl are not killed by a broken pipe, but exit with a code of their own.
    if run.state.stages[index].reader_left and code:
        what += f", after its reader had left; {_IF_MEANT}, give that stage ok_codes=(0, {code})"
    elif stage.pipefail and code == 141:  # That is how a shell reports death by SIGPIPE.
        advice = "give that pipeline a shell() of its own, or pass pipefail=False"
        what += f", a broken pipe, which pipefail counts as a failure; {_IF_MEANT}, {advice}"
    elif stage.pipefail and re.search(_SIGNS_OF_A_BROKEN_PIPE, quote):
        what += f", perhaps for a broken pipe; {_IF_MEANT}, pass ok_codes or pipefail=False"
    text = message(run, what, result, quote)
    return errors.CommandFailed(text, result=result, cmd=list(argv), returncode=code)


def _connection_failed(run: RunView, result: Result, index: int) -> BaseException | None:
    """The error for the remote stage at ``index``, which ended without its program's status."""
    stage = run.remote_stages[index]
    if isinstance(stage.error, CannotStart):
        return _cannot_start(run, result, stage.error, index)
    if isinstance(stage.error, CannotWrite):
        return write_failed(run, result, stage.error)
    if stage.error is not None:  # Something went wrong on this machine.
        return stage.error
    code = stage.client_returncode
    how = f"the client {ending(code)}" if code else "the remote side ended without a status"
    where = f" of {stage_name(run.plan, index)}" if len(result.stages) > 1 else ""
    quote = quoted_client(run, *stage.recent_output)
    text = message(run, f"failed in the connection{where}: {how}", result, quote)
    return errors.ConnectionFailed(text, result=result)


def _timed_out(run: RunView, result: Result) -> errors.TimeoutExpired:
    assert run.state.payload is not None
    clock, length, _ = limit = run.state.payload.limit
    details = tree_lines(result.tree)
    if clock is Clock.BUDGET and run.state.stages[0].pid is None:
        details += "\nTo clean up after a budget has run out, use budget(seconds, shield=True)."
    text = message(run, timing_out(limit), result, details + quoted_output(run, result))
    facts = {"cmd": list(result.stages[0].argv), "timeout": length / 1e9, "clock": clock.value}
    return errors.TimeoutExpired(text, result=result, **facts)


def _limit_exceeded(run: RunView, result: Result) -> errors.LimitExceeded:
    assert run.state.exceeded is not None
    limit, allowed, used = run.state.exceeded
    what = {
        "memory": f"used {size(used)} of memory, over its limit of {size(allowed)}",
        "cpu_time": f"used {seconds(round(used, -6))} of CPU, over its limit of {seconds(allowed)}",
        "processes": f"had {used} processes at once, over its limit of {allowed}",
    }[limit]
    if any(stage.killed for stage in result.stages):
        what += ", and was killed"
    # A run over its limit is killed with no grace. The usual note on a killed stage says that it
    # ignored the stop signal, which would be untrue here, so hide the kills from the message.
    stages = tuple(replace(stage, terminated=False, killed=False) for stage in result.stages)
    shown = replace(result, stages=stages)
    text = message(run, what, shown, tree_lines(result.tree, limit) + quoted_output(run, shown))
    in_its_unit = used / 1e9 if limit == "cpu_time" else used
    return errors.LimitExceeded(text, result=result, limit=limit, used=in_its_unit)


def _spawn_failed(run: RunView, result: Result) -> BaseException | None:
    """The error for a stage that could not be started, on this machine or on a remote one.

    A cause that is neither an ``OSError`` nor a ``CannotStart`` is returned as it is.
    """
    cause: BaseException | None = run.shared.launch.error
    if result.failed_stage in run.remote_stages:
        cause = run.remote_stages[result.failed_stage].error or cause
    if isinstance(cause, OSError):
        reason = cause.strerror or str(cause)
        if cause.errno == errno.EMFILE:
            reason += "; raise the limit (ulimit -n), or run fewer at once"
        cause = CannotStart(SpawnFailure.OTHER, reason, cause.errno, None)
    if not isinstance(cause, CannotStart):
        return cause
    return _cannot_start(run, result, cause, result.failed_stage or 0)


def _cannot_start(run: RunView, result: Result, cause: CannotStart, index: int) -> Exception:
    where = f"{stage_name(run.plan, index)}: " if len(result.stages) > 1 else ""
    reason = escape(mask(str(cause), frozenset(run.secrets)))
    kind = _BY_FAILURE.get(cause.failure) or errors.for_errno(errors.SpawnError, cause.errno)
    text = message(run, f"could not start: {where}{reason}", result)
    strerror = cause.errno and os.strerror(cause.errno)
    return kind(text, result=result, errno=cause.errno, strerror=strerror, filename=cause.path)
