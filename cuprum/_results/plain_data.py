"""A result as plain data, for ``Result.to_dict``, ``--report`` and a durable run's directory.

The last two are stored formats, so a key may be added here but never changes its meaning.
"""

from datetime import UTC, datetime
from typing import Any

from cuprum._command.secrets import mask, reveal


def result_as_dict(result: Any) -> dict[str, Any]:
    # Input that was sent while it ran may have added secrets since the arguments were masked.
    secrets = [reveal(each) for each in result._secrets]
    stages = [
        {
            "argv": [str(mask(word, secrets)) for word in stage.argv],
            "pid": stage.pid,
            "returncode": stage.returncode,
            "terminated": stage.terminated,
            "killed": stage.killed,
            "usage": {**vars(stage.usage)},
        }
        for stage in result.stages
    ]
    blamed = result.failed_stage
    deciding = stages[len(stages) - result._substituted - 1 if blamed is None else blamed]
    error = None
    if result._error is not None:
        kind, message, _ = result._error.plain
        error = {"type": kind.__name__, "message": message.partition("\n")[0]}
    return {
        "argv": [*deciding["argv"]],
        "pid": deciding["pid"],
        "label": result.label,
        "outcome": result.outcome.value,
        "ok": result.ok,
        "returncode": result.returncode,
        "error": error,
        "clock": result._clock,
        "limit": result._limit,
        "start_time": None if result._start_time is None else timestamp(result._start_time),
        "duration": result.duration,
        "terminated": any(stage.terminated for stage in result.stages),
        "killed": any(stage.killed for stage in result.stages),
        "late": result.late,
        "survivors": [*result.survivors],
        "leftovers": [*result.leftovers],
        "search_failed": result.search_failed,
        "truncated": result.truncated,
        "dropped": result.dropped,
        "usage": {**vars(result.usage)},
        "tree": [{**vars(process), "argv": [*process.argv]} for process in result.tree],
        "failed_stage": blamed,
        "stages": stages,
        "earlier": [result_as_dict(attempt) for attempt in result.earlier],
    }


def private_fields(result: Any) -> dict[str, Any]:
    """What a durable run stores beside those keys, so that the whole result can be rebuilt."""
    fields = {"substituted": result._substituted}
    fields["encoding"], fields["errors"] = result._codec
    if result._error is not None:
        kind, message, attributes = result._error.plain
        fields["error"] = {"type": kind.__name__, "message": message, "attributes": attributes}
    return fields


def timestamp(seconds_since_epoch: float) -> str:
    return datetime.fromtimestamp(seconds_since_epoch, UTC).isoformat(timespec="microseconds")
