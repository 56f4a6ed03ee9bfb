"""The arithmetic of deadlines: which comes first, what a timeout reports, and pausing a budget."""

from enum import Enum
from typing import NamedTuple

# Time limits, and what is reported when one fires.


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


# The arithmetic of a budget that can be paused.
#
# Pauses may overlap, so they are counted. When the last one ends, the budget's end moves later by
# the time since the first one began.


class Allowance(NamedTuple):
    """One budget: its length, its end, and the pauses that are under way."""

    length: int
    expires_at: int
    """During a pause this is out of date, since it is moved only when the pause ends."""
    pauses: int = 0
    paused_at: int = 0


def grant(length: int, now: int) -> Allowance:
    return Allowance(length, now + length)


def pause(allowance: Allowance, now: int) -> Allowance:
    paused_at = allowance.paused_at if allowance.pauses else now
    return allowance._replace(pauses=allowance.pauses + 1, paused_at=paused_at)


def resume(allowance: Allowance, now: int) -> Allowance:
    if allowance.pauses == 1 and _is_stopped(allowance):
        allowance = allowance._replace(expires_at=allowance.expires_at + now - allowance.paused_at)
    return allowance._replace(pauses=allowance.pauses - 1)


def time_left(allowance: Allowance, now: int) -> int:
    return max(allowance.expires_at - (allowance.paused_at if allowance.pauses else now), 0)


def as_deadline(allowance: Allowance) -> Deadline | None:
    if _is_stopped(allowance):
        return None
    return Deadline(Clock.BUDGET, allowance.length, allowance.expires_at)


def _is_stopped(allowance: Allowance) -> bool:
    """A pause does not revive a budget that had already expired."""
    return allowance.pauses > 0 and allowance.paused_at < allowance.expires_at
