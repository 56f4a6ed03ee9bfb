"""Turns a Result into what ``result.json`` holds, and back.

That is ``Result.to_dict`` with a few more keys. The output itself is not stored there, only the
offsets at which it lies in the logs. A reader ignores the keys that it does not know, so a later
release may add some.
"""

from collections.abc import Callable
from dataclasses import fields
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from cuprum._core.state import Outcome
from cuprum._durable.logs import Piece, read_pieces, size_of
from cuprum._results import errors
from cuprum._results.result import (
    ErrorRecord,
    ProcessInfo,
    Result,
    StageResult,
    Usage,
    private_fields,
)

_READ_AT_ONCE = 1 << 20
"""Longer output is read only when it is asked for. Its files are kept open for that, so that the
directory can be deleted meanwhile. For short output, the descriptors would cost more than it."""
_T = TypeVar("_T", Result, StageResult, Usage, ProcessInfo)


def to_stored(result: Result, outputs_by_attempt: list[list[dict[str, Any]]]) -> dict[str, Any]:
    """The result as data for JSON. ``outputs_by_attempt`` comes from ``RunLogs.attempts``."""
    *earlier, outputs = outputs_by_attempt
    stored = result.to_dict() | private_fields(result)
    dropped = sum(output["dropped"] for output in outputs)
    is_whole = not dropped and all(output["logged_to_end"] for output in outputs)
    attempts = zip(result.earlier, earlier, strict=True)
    return stored | {
        "truncated": result.truncated or not is_whole,
        "dropped": dropped,
        "outputs": outputs,
        "started_at": result.started_at,
        "exited_at": result.exited_at,
        "earlier": [to_stored(attempt, [its_outputs]) for attempt, its_outputs in attempts],
    }


def from_stored(stored: dict[str, Any], find: Callable[[str, int, int], list[Piece]]) -> Result:
    """Rebuild a result. ``find(log, start, end)`` opens the part of a log between two offsets."""
    codec = stored["encoding"], stored["errors"]
    stages = [
        _rebuilt(StageResult, stage, _via=stage.get("via"), _codec=codec)
        for stage in stored["stages"]
    ]
    result = _rebuilt(
        Result,
        stored,
        outcome=Outcome(stored["outcome"]),
        stages=tuple(stages),
        earlier=tuple(from_stored(attempt, find) for attempt in stored["earlier"]),
        tree=tuple(_rebuilt(ProcessInfo, each) for each in stored["tree"]),
        _codec=codec,
        _substituted=stored["substituted"],
        _error=stored["error"] and _error(stored["error"]),
        _start_time=datetime.fromisoformat(stored["start_time"]).timestamp(),
        _clock=stored["clock"],
        _limit=stored["limit"],
    )
    for output in stored["outputs"]:
        head, tail = (find(output["log"], *output[part]) for part in ("head", "tail"))
        is_stdout = output["stream"] == "stdout"
        owner = result if is_stdout else stages[output["stage"]]
        name = "_stdout" if is_stdout else "stderr_bytes"
        # These objects are frozen, but nobody has seen them yet. A result calls ``_details`` when
        # it is asked for a field that it lacks.
        vars(owner)["_gap"] = size_of(head), output["dropped"]
        del vars(owner)[name]
        vars(owner)["_details"] = partial(_output_field, name, head + tail)
        if size_of(head + tail) <= _READ_AT_ONCE:
            getattr(owner, name)
    return result


def _output_field(name: str, pieces: list[Piece]) -> dict[str, bytes]:
    return {name: read_pieces(pieces)}


def _rebuilt(kind: type[_T], stored: dict[str, Any], **others: Any) -> _T:
    """Make a dataclass from ``others``, and from the stored values that it has fields for."""
    known = {each.name: stored[each.name] for each in fields(kind) if each.name in stored}
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in known.items()}
    if "usage" in known:
        values["usage"] = _rebuilt(Usage, known["usage"])
    return kind(**values | others)


def _error(stored: dict[str, Any]) -> ErrorRecord:
    """Rebuild the record of an error from the name of its class, its message and its attributes.

    The name is looked up only among our own errors, so that a file in the directory can never make
    us import or run other code.
    """
    kind: Any = vars(errors).get(stored["type"])
    if not (isinstance(kind, type) and issubclass(kind, errors.CuprumError)):
        kind = OSError if stored["type"] == "OSError" else errors.CuprumError
    return ErrorRecord(kind, stored["message"], stored["attributes"])
