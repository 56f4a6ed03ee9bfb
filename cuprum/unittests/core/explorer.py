"""Visits every state that the reducer can reach, with time reduced to which timer fires next.

``python -m cuprum.unittests.core.explorer`` prints the counts.

A new event or cause goes in ``AT_ANY_TIME``, in ``other_moves`` if it depends on the state, or in
``own_moves`` if it needs no help from a child or the caller. The search fails until it sends every
type of event. A new field needs nothing, unless it holds a time (see ``timeless``) or is worth
blanking to save states (see ``forgetful``).
"""

from collections import defaultdict
from itertools import product
from typing import NamedTuple, get_args

from cuprum._core import events
from cuprum._core.effects import Action
from cuprum._core.idle import Work, watch_from
from cuprum._core.limits import ResourceLimits, Use
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import (
    CleanupScope,
    Outcome,
    PipePhase,
    Policy,
    RunPhase,
    Stage,
    State,
    Tree,
    TreePhase,
    initial,
)
from cuprum._core.timeouts import Clock, Deadline
from cuprum.unittests.core.blanks import BLANK, blanker, same_but_for_blanks, without_reading_blanks
from cuprum.unittests.core.referee import Books, check_step, pid_of

NOW, PAST, FUTURE = 0, -1, 10**12
STRAY = 999
TIMEOUT = Deadline(Clock.TIMEOUT, 1, FUTURE)
BINDING_BUDGET = Deadline(Clock.BUDGET, 1, FUTURE - 1)
SLACK_BUDGET = Deadline(Clock.BUDGET, 1, FUTURE + 1)
SPENT_BUDGET = Deadline(Clock.BUDGET, 1, PAST)
IDLE = watch_from(FUTURE, False, NOW)
LIMITS = ResourceLimits(memory=1, cpu_time=1)
AT_THE_LIMITS, TOO_MUCH_MEMORY, TOO_MUCH_CPU = Use(1, 1, 9), Use(2, 1, 9), Use(1, 2, 9)


class Scope(NamedTuple):
    """What one search tries."""

    stages: int
    fail_fast: tuple = (True, False)
    leftovers: tuple = (CleanupScope.GROUPS,)
    output_lasts: bool = True
    """If not, the output pipe ends as soon as it is open, which saves most of the states."""
    strays: bool = True
    fed: bool = False
    idle: bool = False
    limits: ResourceLimits | None = None
    substituted: int = 0
    functions: tuple = ()
    stages_only: bool = False
    waits_for_pipes: bool = False
    winds_down: bool = False
    unidentified: bool = False
    """Whether a search may meet an orphan that it cannot identify."""


SCOPES = {
    1: Scope(1, fail_fast=(True,), leftovers=tuple(CleanupScope), fed=True, idle=True),
    2: Scope(2),
    3: Scope(3, output_lasts=False, strays=False),
}
LIMITED_SCOPES = {
    1: Scope(1, fail_fast=(True,), leftovers=tuple(CleanupScope), limits=LIMITS),
    2: Scope(2, output_lasts=False, strays=False, limits=LIMITS),
}

_BRIEF = {"fail_fast": (False,), "output_lasts": False}
TREE_SCOPES = {
    "a substituted command": Scope(2, leftovers=tuple(CleanupScope), substituted=1, **_BRIEF),
    "a substituted pipeline": Scope(3, strays=False, substituted=2, **_BRIEF),
    "a function": Scope(2, strays=False, functions=(0,), **_BRIEF),
    "only the stages told": Scope(2, (True,), output_lasts=False, stages_only=True),
    "a standard call": Scope(1, (True,), (CleanupScope.NOTHING,), fed=True, waits_for_pipes=True),
    "a block that is left": Scope(2, output_lasts=False, strays=False, winds_down=True),
    "an unidentified orphan": Scope(1, (True,), output_lasts=False, unidentified=True),
}


def starting_states(scope):
    ok_codes = ((0,),) * scope.stages
    for fail_fast, leftovers in product(scope.fail_fast, scope.leftovers):
        policy = Policy(ok_codes, 1, scope.fed, fail_fast, FUTURE, FUTURE, 15, leftovers)
        shared = ("limits", "substituted", "functions", "stages_only", "waits_for_pipes")
        policy = policy._replace(**{name: getattr(scope, name) for name in shared})
        yield initial(policy, TIMEOUT, IDLE if scope.idle else None)


def timeless(state):
    """Every armed timer lies in the future. The moves bring them due, one at a time."""
    tree, changes = state.tree, {}
    if state.timeout is not BLANK:
        changes["timeout"] = TIMEOUT
    if state.budget == SPENT_BUDGET:
        changes["budget"] = BINDING_BUDGET
    if state.idle is not BLANK and state.idle:
        changes["idle"] = IDLE._replace(check_at=state.idle.check_at and FUTURE)
    if state.phase_ends not in (None, FUTURE):
        changes["phase_ends"] = FUTURE
    if state.stop_at not in (None, FUTURE, BLANK):
        changes["stop_at"] = FUTURE
    if tree.search_at not in (None, FUTURE) or tree.search_gap != 1:
        search_at = None if tree.search_at is None else FUTURE
        changes["tree"] = tree._replace(search_at=search_at, search_gap=1)
    return state._replace(**changes) if changes else state


blank_reports = blanker(State, "signal", "overran", "waiter_left")
blank_limits = blanker(State, "timeout", "budget", "idle", "stop_at")
blank_blame = blanker(State, "failed_stage")
blank_ending = blanker(State, "cause", "failed_stage", "fired", "exceeded", "payload", "cancelled")
blank_exit = blanker(Stage, "returncode", "killed")
blank_terminated = blanker(Stage, "terminated")
blank_leftovers = blanker(Tree, "terminated")


def forgetful(books, state):
    """Blank each field from the point at which the reducer is done with it, so that states which
    differ only there are one. Blanking too early fails the search, at the step that reads the
    field. What is struck from the books stays forbidden by other rules.
    """
    phase, launching = state.phase, books.launching(state)
    past_grace = phase in (RunPhase.KILLING, RunPhase.FINISHED)
    stopped = past_grace or phase is RunPhase.STOPPING
    strays_told = past_grace or (stopped and state.tree.phase is not TreePhase.UNTOUCHED)

    struck = {(Action.FLUSH_OUTPUT, 0)} if (Action.CLOSE_OUTPUT, 0) in books.done else set()
    if not launching:
        struck.add((Action.WITHDRAW, 0))
    if past_grace:
        struck.add((Action.TERMINATE_STRAY, STRAY))
    stages = list(state.stages)
    for index in books.reaped if books.held_exit is None or stopped else ():
        stages[index] = blank_exit(stages[index])
        struck.add((Action.KILL, index))
        if strays_told:
            stages[index] = blank_terminated(stages[index])
            struck.add((Action.TERMINATE, index))
    books = books._replace(done=books.done - struck, ended_well=frozenset())
    state = blank_reports(state._replace(stages=tuple(stages), tree=blank_leftovers(state.tree)))

    if stopped:
        books, state = books._replace(held_exit=None, winds_down=False), blank_limits(state)
    if phase is RunPhase.FINISHED:
        books = books._replace(cause=BLANK, blamed=BLANK, clock=BLANK, passed=BLANK)
        return books, blank_ending(state)
    if stopped and not launching:
        return books._replace(blamed=BLANK), blank_blame(state)
    return books, state


def overdue(state):
    """The state with its binding limit run out, in a list that is empty once limits are blank."""
    if state.timeout is BLANK:
        return []
    if state.budget == BINDING_BUDGET:
        return [state._replace(budget=SPENT_BUDGET)]
    return [state._replace(timeout=TIMEOUT._replace(expires_at=PAST))]


def own_moves(state):
    """What happens with no help from any child: timers, and the executor's own answers."""
    yield state, events.Begun(NOW)
    timers = overdue(state)
    if state.phase_ends is not None:
        timers.append(state._replace(phase_ends=PAST))
    if state.stop_at not in (None, BLANK):
        timers.append(state._replace(stop_at=PAST))
    if state.tree.search_at is not None:
        timers.append(state._replace(tree=state.tree._replace(search_at=PAST)))
    if state.idle is not BLANK and state.idle and state.idle.check_at:
        timers.append(state._replace(idle=state.idle._replace(check_at=PAST)))
    for due in timers:
        if without_reading_blanks(next_tick, due) == PAST:
            yield due, events.Tick(NOW)
    if state.outputs[0] is PipePhase.CLOSING:
        yield state, events.OutputEnded(NOW, 0, False)


AT_ANY_TIME = (
    events.Tick(NOW),
    events.OutputEnded(NOW, 0, True),
    events.InputEnded(NOW),
    events.Cancelled(NOW),
    events.Stopped(NOW),
    events.Aborted(NOW, Outcome.OUTPUT_LIMIT),
    events.Aborted(NOW, Outcome.FAILED),
    events.WaiterLeft(NOW),
    events.BudgetMoved(NOW, None),
    events.BudgetMoved(NOW, BINDING_BUDGET),
    events.BudgetMoved(NOW, SLACK_BUDGET),
    events.BudgetMoved(NOW, SPENT_BUDGET),
    events.Sampled(NOW, NOW, Work()),
)


def other_moves(scope, books, state):
    """What the children and the caller may do, or never do."""
    for event in AT_ANY_TIME:
        yield state, event
    running, late = state.phase is RunPhase.RUNNING, overdue(state)
    if scope.winds_down:
        yield state, events.WindDown(NOW)
    if scope.limits:
        for use in (AT_THE_LIMITS, TOO_MUCH_MEMORY):
            yield state, events.Measured(NOW, use)
        for stage, when, code in product(range(books.spawned), [state, *late], (0, 1)):
            yield when, events.Exited(NOW, stage, code, False, TOO_MUCH_CPU)
    for when in late:
        yield when, events.Begun(NOW)
    if running:
        yield state, events.Cancelled(NOW, signal=2)
    if books.launching(state):
        yield state, events.Spawned(NOW, books.spawned, pid_of(books.spawned))
        for when in late if scope.substituted else ():
            yield when, events.Spawned(NOW, books.spawned, pid_of(books.spawned))
        yield state, events.SpawnFailed(NOW, books.spawned)
    for stage in range(books.spawned):
        if running and stage not in books.reaped:
            for when, code, lingers in product([state, *late], (0, 1, -13), (False, True)):
                yield when, events.Exited(NOW, stage, code, lingers)
                if code and stage != state.policy.last:
                    yield when, events.Exited(NOW, stage, code, lingers, reader_left=True)
        else:
            unread = state.phase is RunPhase.DRAINING and stage not in books.reaped
            for code in (0, 1) if unread else (1,):
                yield state, events.Exited(NOW, stage, code, False)
    if state.outputs[0] is PipePhase.OPEN:
        yield state, events.OutputEnded(NOW, 0, False)
    for when in late if books.held_exit is not None else ():
        yield from ((when, events.OutputEnded(NOW, 0, True)), (when, events.InputEnded(NOW)))
    if running and state.idle:
        idle = state.idle._replace(progress_at=-FUTURE)
        yield state._replace(idle=idle), events.Sampled(NOW, -FUTURE, Work())
    if books.searching:
        leader = events.FoundProcess(pid_of(0), 0)
        answers = [None, ()]
        if scope.strays:
            answers.append((leader, events.FoundProcess(STRAY, None)))
            answers += [(events.FoundProcess(STRAY, stage),) for stage in range(books.spawned)]
        else:
            answers.append((leader,))
        for found in answers:
            yield state, events.Searched(NOW, state.tree.scope, found)
            if scope.unidentified:
                yield state, events.Searched(NOW, state.tree.scope, found, unidentified=True)
        yield state, events.Searched(NOW, CleanupScope.GROUPS, ())


def moves_from(scope, books, state):
    """The moves, in groups, each with whether it needs no help."""
    if not scope.output_lasts and state.outputs[0] is PipePhase.OPEN:
        return [(True, [(state, events.OutputEnded(NOW, 0, True))])]
    return [(True, own_moves(state)), (False, other_moves(scope, books, state))]


def explore(stages, on_step=None):
    """The number of states and of steps, in the scope that is set for so many stages."""
    return search(SCOPES[stages], on_step)


def search(scope, on_step=None):
    """It fails unless every type of event was sent, and every state reaches the end unaided."""
    nodes = [forgetful(Books(), timeless(state)) for state in starting_states(scope)]
    numbers = {node: number for number, node in enumerate(nodes)}
    unaided_from, ending, steps, sent = defaultdict(list), [], 0, set()
    for number, (books, state) in enumerate(nodes):  # It grows, so short histories come first.
        if state.phase is RunPhase.FINISHED:
            ending.append(number)
        for unaided, moves in moves_from(scope, books, state):
            for before, event in moves:
                steps += 1
                sent.add(type(event))
                after, effects = without_reading_blanks(step, before, event)
                new_books = check_step(books, before, event, after, effects)
                if new_books == books and same_but_for_blanks(before, after):
                    continue
                if on_step:
                    on_step(before, event, after)
                successor, known = forgetful(new_books, timeless(after)), len(numbers)
                if (reached := numbers.setdefault(successor, known)) == known:
                    nodes.append(successor)
                if unaided:
                    unaided_from[reached].append(number)
    if scope.limits is None:
        sent.add(events.Measured)  # Only a run with limits is sampled for them.
    if not scope.winds_down:
        sent.add(events.WindDown)
    unsent = [kind.__name__ for kind in get_args(events.Event) if kind not in sent]
    assert not unsent, f"never sent: {', '.join(unsent)}"
    can_end = set(ending)
    while ending:
        earlier = set(unaided_from[ending.pop()]) - can_end
        can_end |= earlier
        ending += earlier
    stuck = [node for node, number in numbers.items() if number not in can_end]
    assert not stuck, f"cannot reach the end: {stuck[0]}"
    return len(numbers), steps


if __name__ == "__main__":
    for count in SCOPES:
        print(count, "stages: {:,} states, {:,} steps".format(*explore(count)), flush=True)
    for count, scope in LIMITED_SCOPES.items():
        print(count, "stages, limits: {:,} states, {:,} steps".format(*search(scope)), flush=True)
    for name, scope in TREE_SCOPES.items():
        print(name + ": {:,} states, {:,} steps".format(*search(scope)), flush=True)
