"""The arithmetic of a budget that can be paused.

Pauses may overlap, so they are counted. When the last one ends, the budget's end moves later by the
time since the first one began.
"""

from typing import NamedTuple

from cuprum._core.timeouts import Clock, Deadline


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
