"""Turns a Result into what ``result.json`` holds, and back.

That is ``Result.to_dict`` with a few more keys. The output itself is not stored there, only the
offsets at which it lies in the logs. A reader ignores the keys that it does not know, so a later
release may add some.
"""

from collections.abc import Callable
from dataclasses import fields
from datetime import datetime
from typing import Any

from cuprum._core.state import Outcome
from cuprum._results import errors
from cuprum._results.excerpt import KeptOutput
from cuprum._results.result import (
    ErrorRecord,
    PlainError,
    ProcessInfo,
    Result,
    StageResult,
    Usage,
    private_fields,
)

_NOTHING = KeptOutput(b"", 0, 0)


def to_stored(result: Result, outputs_by_attempt: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """The result as data for JSON. ``outputs_by_attempt`` comes from ``RunLogs.attempts``."""
    *earlier, outputs = outputs_by_attempt
    stored = result.to_dict() | private_fields(result)
    dropped = sum(output["dropped"] for output in outputs)
    is_whole = not dropped and all(output["logged_to_end"] for output in outputs)
    return stored | {
        "truncated": result.truncated or not is_whole,
        "dropped": dropped,
        "outputs": outputs,
        "started_at": result.started_at,
        "exited_at": result.exited_at,
        "earlier": [
            to_stored(attempt, [its_outputs])
            for attempt, its_outputs in zip(result.earlier, earlier, strict=True)
        ],
    }


def from_stored(stored: dict[str, Any], read: Callable[[str, int, int], bytes]) -> Result:
    """Rebuild a result. ``read(log, start, end)`` gives the bytes of a log between two offsets."""
    codec = stored["encoding"], stored["errors"]
    stdout, stderrs = _NOTHING, {}
    for output in stored["outputs"]:
        head, tail = (read(output["log"], *output[part]) for part in ("head", "tail"))
        kept = KeptOutput(head + tail, len(head), output["dropped"])
        if output["stream"] == "stdout":
            stdout = kept
        else:
            stderrs[output["stage"]] = kept
    stages = [
        StageResult(
            **_pick(stage, "pid", "returncode", "terminated", "killed"),
            argv=tuple(stage["argv"]),
            usage=_usage(stage["usage"]),
            stderr_bytes=stderrs.get(index, _NOTHING).data,
            _gap=stderrs.get(index, _NOTHING)[1:],
            _codec=codec,
        )
        for index, stage in enumerate(stored["stages"])
    ]
    return Result(
        **_pick(stored, "returncode", "label", "failed_stage", "started_at", "exited_at"),
        **_pick(stored, "duration", "truncated", "dropped", "late", "search_failed"),
        outcome=Outcome(stored["outcome"]),
        _stdout=stdout.data,
        stages=tuple(stages),
        earlier=tuple(from_stored(attempt, read) for attempt in stored["earlier"]),
        survivors=tuple(stored["survivors"]),
        leftovers=tuple(stored["leftovers"]),
        usage=_usage(stored["usage"]),
        tree=tuple(map(_process, stored["tree"])),
        _codec=codec,
        _gap=stdout[1:],
        _substituted=stored["substituted"],
        _error=stored["error"] and _error(stored["error"]),
        _start_time=datetime.fromisoformat(stored["start_time"]).timestamp(),
        _clock=stored["clock"],
        _limit=stored["limit"],
    )


def _pick(stored: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: stored[key] for key in keys}


def _known_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The stored values that are fields of the dataclass ``kind`` in this release."""
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


def _usage(stored: dict[str, Any]) -> Usage:
    return Usage(**_known_fields(Usage, stored))


def _process(stored: dict[str, Any]) -> ProcessInfo:
    return ProcessInfo(**_known_fields(ProcessInfo, stored | {"argv": tuple(stored["argv"])}))


def _error(stored: dict[str, Any]) -> ErrorRecord:
    """Rebuild the record of an error from the name of its class, its message and its attributes.

    The name is looked up only among our own errors, so that a file in the directory can never make
    us import or run other code.
    """
    kind: Any = vars(errors).get(stored["type"])
    if not (isinstance(kind, type) and issubclass(kind, errors.CuprumError)):
        kind = OSError if stored["type"] == "OSError" else errors.CuprumError
    return ErrorRecord(PlainError(kind, stored["message"], stored["attributes"]))
