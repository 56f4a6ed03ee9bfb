"""Time limits, and what is reported when one fires."""

from enum import Enum
from typing import NamedTuple


class Clock(Enum):
    """The kinds of time limit, by the names that errors give them."""

    TIMEOUT = "timeout"
    IDLE = "idle"
    BUDGET = "budget"


class Deadline(NamedTuple):
    """One time limit: how long it was, and when it runs out."""

    clock: Clock
    length: int
    expires_at: int


class TimeoutPayload(NamedTuple):
    """What the error of a timed-out run is built from. The output is that of the run's result."""

    limit: Deadline
    exited_at: int


def earliest(first: Deadline | None, second: Deadline | None) -> Deadline | None:
    """The limit that runs out first. A tie goes to ``first``."""
    if first is None or (second is not None and second.expires_at < first.expires_at):
        return second
    return first


def soonest(first: int | None, second: int | None) -> int | None:
    """The earlier of two times, where None means never."""
    if first is None:
        return second
    return first if second is None else min(first, second)


def resolve_timeout_payload(
    captured: TimeoutPayload | None, configured: Deadline | None, fallback_time: int
) -> TimeoutPayload:
    """What a timed-out run reports: the payload already captured, else a new one."""
    if captured is not None:
        return captured
    if configured is None:
        raise RuntimeError("a run timed out although no limit was configured")
    return TimeoutPayload(configured, fallback_time)
