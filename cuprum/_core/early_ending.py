"""Decides which runs may end without the supervisor, and when one has to be handed over to it.

Most commands exit within milliseconds, print little and leave nothing behind. For those, waking the
supervisor's thread and being woken by it costs a third as much as the command itself. So a simple
run starts out *unsupervised*. Its caller only looks at the process and its pipes, and consumes
nothing. If the process exits in time with its pipes ended, the caller concludes the run by itself,
which we call an *early ending*. In every other case the run is *handed over*, and the supervisor
takes it from the start, just as it takes any other run.

An unsupervised run is never signalled, searched or measured, so it has to be handed over before any
of that is due. Its caller may be stuck by then, as in a blocked event loop. So the supervisor also
makes a *sweep* of the unsupervised runs every ``SWEEP_GAP``, and takes over those that need it.
"""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from cuprum._core import events
from cuprum._core.deadlines import Deadline, earliest
from cuprum._core.limits import LONGEST_LEAD, snapshot_time
from cuprum._core.reducer import step
from cuprum._core.state import CleanupScope, Policy, RunPhase, State, initial
from cuprum._core.verdict import Verdict, verdict

SWEEP_GAP = 25_000_000
LONGEST_UNSUPERVISED = 500_000_000
"""For a run that lasts longer than this, the supervisor's cost is too small to matter."""
_MOST_AHEAD = LONGEST_LEAD + 2 * SWEEP_GAP
"""No hand-over has to come longer than this before a deadline."""
LONGEST_WAIT_FOR_EXIT = 2_000_000
"""How long a process has in which to exit, once it has printed something or closed a pipe. Nobody
is reading, so a process that went on to print a lot would be held up for this long."""
MOST_UNREAD = 4095
"""More output than this is a sign of much more, since a full buffer of C's stdio is 4,096 bytes."""


class Seen(NamedTuple):
    """What the caller can see of an unsupervised run without changing it."""

    has_exited: bool
    ended_pipes: int
    """How many of the output pipes no process can write to any more."""
    unread: int
    """How many bytes are waiting in the output pipes."""


class Move(Enum):
    """What the caller of an unsupervised run does next."""

    WAIT = auto()
    CONCLUDE = auto()
    HAND_OVER = auto()


def may_end_early(policy: Policy, has_work_meanwhile: bool) -> bool:
    """Whether a run may start out unsupervised, as far as its plan can tell.

    It needs the supervisor from the start if there is anything to do for it before its only process
    exits, or if its jobs have to be stopped afterwards. ``has_work_meanwhile`` stands for the work
    that a policy does not show, such as a sink, an idle timeout or a terminal.
    """
    has_work = has_work_meanwhile or policy.fed or policy.atomic_outputs or policy.limits
    is_one_process = len(policy.ok_codes) == 1 and not (policy.functions or policy.remote)
    leaves_jobs = policy.leftovers in (CleanupScope.HOLDERS, CleanupScope.NOTHING)
    return is_one_process and leaves_jobs and not has_work


def hand_over_time(timeout: Deadline | None, budget: Deadline | None, now: int) -> int | None:
    """Return the time by which such a run has to be handed over, or None if that is from the start.

    The first thing due is the snapshot before its deadline, and the hand-over leaves time for a
    sweep ahead of that.
    """
    latest = now + LONGEST_UNSUPERVISED
    if (limit := earliest(timeout, budget)) is not None and limit.expires_at < latest + _MOST_AHEAD:
        latest = min(latest, snapshot_time(limit.length, limit.expires_at) - 2 * SWEEP_GAP)
    return latest if latest > now else None


def next_move(
    seen: Seen, outputs: int, max_output: int | None, now: int, hand_over_at: int
) -> tuple[Move, int]:
    """Decide what to do about what was seen. Also return the new time for the hand-over."""
    fits = seen.unread <= MOST_UNREAD and (max_output is None or seen.unread <= max_output)
    if not fits or now >= hand_over_at:
        return Move.HAND_OVER, hand_over_at
    if seen.has_exited:
        return Move.CONCLUDE if seen.ended_pipes == outputs else Move.HAND_OVER, hand_over_at
    if seen.unread or seen.ended_pipes:
        return Move.WAIT, min(hand_over_at, now + LONGEST_WAIT_FOR_EXIT)
    return Move.WAIT, hand_over_at


def is_swept_up(hand_over_at: int, has_news: bool, had_news: bool, now: int) -> bool:
    """Whether a sweep takes a run over. It ``has_news`` if its caller has yet to see an event.

    A busy event loop is often a moment behind, so the news has to have been there at the previous
    sweep too.
    """
    return (has_news and had_news) or now >= hand_over_at


@lru_cache(256)
def ended_early(policy: Policy, code: int | None, lingers: bool) -> tuple[State, Verdict] | None:
    """Return the final state and the verdict of a run that ``next_move`` has said to conclude.

    The result is None if the exit leaves work for the supervisor after all, as it does if the
    process may have left jobs behind. The reducer's answer does not depend on the pid or on the
    times, so we need not ask twice. The state has placeholders for those.
    """
    history: list[events.Event] = [events.Begun(0), events.Spawned(0, 0, 1)]
    history += [events.OutputEnded(0, output, True) for output in range(policy.outputs)]
    state = initial(policy, None)
    for event in (*history, events.Exited(0, 0, code, lingers)):
        state, _ = step(state, event)
    return (state, verdict(state)) if state.phase is RunPhase.FINISHED else None
