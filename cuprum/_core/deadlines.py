"""The arithmetic of time limits: which comes first, what a timeout reports, and pausing a budget.

A run can have three kinds of time limit: its own timeout, an idle timeout, and a *budget*, which is
a length of time that all the runs inside a ``with`` block share. Each is described by a
``Deadline``. Only a budget can be paused, and an ``Allowance`` keeps track of that.
"""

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
    """The details for the error of a run that timed out. Its output comes from the run's result."""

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


_ORDINARY_LATENESS = 500_000_000
_LONGEST_OVERLOAD = 10_000_000_000


def overloaded_until(due: int, now: int) -> int:
    """Return until when the supervisor counts as overloaded, if a timer fires this late.

    That happens when thousands of runs end at once on a busy machine. The searches for their
    processes are a backlog of the same size, which we expect to take about as long again.
    """
    return now + min(2 * (now - due - _ORDINARY_LATENESS), _LONGEST_OVERLOAD)


def resolve_timeout_payload(
    captured: TimeoutPayload | None, configured: Deadline | None, fallback_time: int
) -> TimeoutPayload:
    """Return the details that a timed-out run reports.

    If they have been ``captured`` already, they are kept. Otherwise they are made from the
    ``configured`` limit, with ``fallback_time`` as the time of exit.
    """
    if captured is not None:
        return captured
    if configured is None:
        raise RuntimeError("a run timed out although no limit was configured")
    return TimeoutPayload(configured, fallback_time)


# Budgets


class Allowance(NamedTuple):
    """The state of one budget: its length, its end, and the pauses that are under way.

    Pauses may overlap, so they are counted. When the last one ends, the budget's end moves later by
    the time since the first one began.
    """

    length: int
    expires_at: int
    """When the budget runs out. During a pause this is out of date, since only ``resume`` moves
    it."""
    pauses: int = 0
    paused_at: int = 0
    """When the first of the present pauses began. It means nothing while ``pauses`` is 0."""


def grant(length: int, now: int) -> Allowance:
    """Start a budget of this length."""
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
    """Return the deadline that the budget sets for its runs, or None while its clock is stopped."""
    if _is_stopped(allowance):
        return None
    return Deadline(Clock.BUDGET, allowance.length, allowance.expires_at)


def _is_stopped(allowance: Allowance) -> bool:
    """Whether a pause has stopped the budget's clock.

    A pause that began after the budget ran out does not count, so it cannot revive the budget.
    """
    return allowance.pauses > 0 and allowance.paused_at < allowance.expires_at
