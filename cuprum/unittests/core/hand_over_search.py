"""Visits every history of an unsupervised run, up to its early ending or its hand-over.

``python -m cuprum.unittests.core.hand_over_search`` prints the counts.

The process may print, close its pipes and exit at any moment. The caller may look at any moment, or
be stuck for good. Only the sweeps are sure to come. Time moves in steps of ``STEP``, and the
policies are those of the reducer's own search.
"""

from itertools import product
from typing import NamedTuple

from cuprum._core import early_ending, events, meter
from cuprum._core.deadlines import Clock, Deadline, soonest
from cuprum._core.early_ending import MOST_UNREAD, SWEEP_GAP, Move, Seen
from cuprum._core.events import Action
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import CleanupScope, RunPhase
from cuprum._core.verdict import verdict
from cuprum.unittests.core import explorer
from cuprum.unittests.core.referee import Books, pid_of, refereed_step

STEP = SWEEP_GAP // 2
LIMITS = [None, SWEEP_GAP, 5 * SWEEP_GAP]
"""The lengths that a timeout and a budget may have."""
MAX_OUTPUTS = [None, 0]
PID = pid_of(0)


class World(NamedTuple):
    hand_over_at: int
    now: int = 0
    history: tuple = (events.Spawned(0, 0, PID),)
    """What the supervisor would have told the reducer, had it been watching."""
    unread: int = 0
    has_news: bool = False
    had_news: bool = False
    """Whether it had news at the latest sweep."""
    needed_since: int | None = None
    """When the process first did something that somebody has to act on."""


def starting_states():
    scopes = [*explorer.SCOPES.values(), *explorer.LIMITED_SCOPES.values()]
    scopes += [*explorer.SPECIAL_SCOPES.values(), *explorer.METER_SCOPES.values()]
    # The reducer's scopes mostly choose what to do with jobs, and often have input.
    scopes += [s._replace(leftovers=tuple(CleanupScope), fed=False) for s in scopes]
    states = {state for scope in scopes for state in explorer.starting_states(scope)}
    for state, timeout, budget in product(states, LIMITS, LIMITS):
        yield state._replace(
            timeout=timeout and Deadline(Clock.TIMEOUT, timeout, timeout),
            budget=budget and Deadline(Clock.BUDGET, budget, budget),
        )


def first_thing_due(state):
    """When the supervisor would first act on a run that does nothing, by either reducer."""
    state, _ = step(state, events.Spawned(0, 0, PID))
    metered, _ = meter.step(meter.MeterState(), state, meter.RunStepped(0))
    return soonest(next_tick(state), meter.next_tick(metered))


def moves_of_the_process(world, outputs):
    kinds = [type(event) for event in world.history]
    ended = kinds.count(events.OutputEnded)
    news = world._replace(has_news=True, needed_since=soonest(world.needed_since, world.now))
    if ended < outputs:
        yield news._replace(history=(*world.history, events.OutputEnded(0, ended, True)))
        yield from (news._replace(unread=n) for n in (1, MOST_UNREAD + 1) if n > world.unread)
    if events.Exited not in kinds:
        for code, lingers in product((0, 1, None), (False, True)):
            yield news._replace(history=(*world.history, events.Exited(0, 0, code, lingers)))


def check_early_ending(state, world):
    """An early ending must be just what the refereed reducer makes of the same history."""
    (exit,) = [each for each in world.history if isinstance(each, events.Exited)]
    ending = early_ending.ended_early(state.policy, exit.returncode, exit.lingers)
    if ending is None:
        return
    books, effects = Books(), []
    for event in (events.Begun(0), *(each._replace(now=world.now) for each in world.history)):
        books, state, more = refereed_step(books, state, event)
        effects += more
    assert state.phase is RunPhase.FINISHED, "an early ending with work left to do"
    harmless = {Action.LAUNCH, Action.CLOSE_OUTPUT, Action.DISOWN, Action.RELEASE, Action.FINISH}
    assert {effect.action for effect in effects} <= harmless, "an effect is skipped"
    unread_later = {"timeout": None, "budget": None, "phase_ends": None, "exited_at": None}
    state = state._replace(stages=(state.stages[0]._replace(pid=ending[0].stages[0].pid),))
    assert ending[0]._replace(**unread_later) == state._replace(**unread_later), "another state"
    assert ending[1] == verdict(state), "another verdict"


def search_one(state, max_output):
    begun, _ = step(state, events.Begun(0))
    hand_over_at = early_ending.hand_over_time(begun.timeout, begun.budget, 0)
    if hand_over_at is None or not early_ending.may_end_early(state.policy, bool(state.idle)):
        return 0, 0
    assert len(state.stages) == 1 and not state.policy.fed, "work before the exit"
    due, outputs = first_thing_due(begun), state.policy.outputs
    # Without a limit nothing changes after the first few sweeps, but for the time.
    horizon = min(hand_over_at, 4 * SWEEP_GAP) if due is None else None
    worlds, endings = {World(hand_over_at)}, 0
    unvisited = [*worlds]
    while unvisited:
        world = unvisited.pop()
        assert due is None or world.now < due, "unsupervised when something is due"
        longest = 2 * SWEEP_GAP + STEP
        assert world.now - soonest(world.needed_since, world.now) <= longest, "left unattended"
        successors = [*moves_of_the_process(world, outputs)]

        kinds = [type(event) for event in world.history]
        seen = Seen(events.Exited in kinds, kinds.count(events.OutputEnded), world.unread)
        move, at = early_ending.next_move(seen, outputs, max_output, world.now, world.hand_over_at)
        if move is Move.WAIT:
            successors.append(world._replace(hand_over_at=at, has_news=False))
        elif move is Move.CONCLUDE:
            assert max_output is None or world.unread <= max_output, "past max_output"
            check_early_ending(state, world)
            endings += 1

        now = world.now + STEP
        later, is_taken = world._replace(now=now), False
        if now % SWEEP_GAP == 0:
            news = world.has_news, world.had_news
            is_taken = early_ending.is_swept_up(world.hand_over_at, *news, now)
            later = later._replace(had_news=world.has_news)
        if not is_taken and (horizon is None or now <= horizon):
            successors.append(later)
        unvisited += set(successors) - worlds
        worlds.update(successors)
    return len(worlds), endings


def search():
    """Return how many states were visited, and in how many of them the caller concluded."""
    counts = [search_one(*each) for each in product(set(starting_states()), MAX_OUTPUTS)]
    return tuple(map(sum, zip(*counts, strict=True)))


if __name__ == "__main__":
    print("{:,} states, {:,} conclusions".format(*search()))
