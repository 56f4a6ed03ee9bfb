"""Visits every state that the reducer can reach, with time reduced to which timer fires next.

``python -m cuprum.unittests.core.explorer`` prints the counts.

A new event or cause goes in ``AT_ANY_TIME``, in ``other_moves`` if it depends on the state, or in
``own_moves`` if it needs no help from a child or the caller. The search fails until it sends every
type of event. A new field needs nothing, unless it holds a time (see ``timeless``) or is worth
blanking to save states (see ``forgetful``).

A second search, ``search_with_meter``, steps a run and its meter together, as the engine does.
"""

from collections import defaultdict
from itertools import product
from typing import NamedTuple, get_args

from cuprum._core import events
from cuprum._core import meter as metering
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.events import Action
from cuprum._core.idle import Work, watch_from
from cuprum._core.limits import ResourceLimits, Use, pace_from
from cuprum._core.meter import MeterAction
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import (
    CleanupScope,
    Outcome,
    PipePhase,
    Policy,
    RemoteEnd,
    RemoteTree,
    RunPhase,
    Stage,
    State,
    StopReason,
    Tree,
    TreePhase,
    initial,
)
from cuprum.unittests.core.blanks import BLANK, blanker, same_but_for_blanks, without_reading_blanks
from cuprum.unittests.core.referee import (
    Books,
    MeterBooks,
    check_meter_at_rest,
    check_meter_step,
    check_step,
    pid_of,
    refereed_step,
)

NOW, PAST, FUTURE = 0, -1, 10**12
STRAY = 999
TIMEOUT = Deadline(Clock.TIMEOUT, 1, FUTURE)
BINDING_BUDGET = Deadline(Clock.BUDGET, 1, FUTURE - 1)
SLACK_BUDGET = Deadline(Clock.BUDGET, 1, FUTURE + 1)
SPENT_BUDGET = Deadline(Clock.BUDGET, 1, PAST)
IDLE = watch_from(FUTURE, False, NOW)
LIMITS = ResourceLimits(memory=1, cpu_time=1)
AT_THE_LIMITS, TOO_MUCH_MEMORY, TOO_MUCH_CPU = Use(1, 1, 9), Use(2, 1, 9), Use(1, 2, 9)

CHOSEN = (CleanupScope.NOTHING, CleanupScope.GROUPS, CleanupScope.EVERYTHING)
BY_DEFAULT = (CleanupScope.HOLDERS,)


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
    loses_spawns: bool = False
    """Whether a spawn may be interrupted after the fork, so that its pid is lost."""
    atomic: bool = False
    """Whether the output goes to an atomic file."""
    holders: bool = False
    """Whether a stray may hold the output."""
    stop_reasons: tuple = ()
    """The reasons for a stop that are tried beside a call of ``stop``."""
    retries: bool = False
    remote: tuple = ()


SCOPES = {
    1: Scope(1, fail_fast=(True,), leftovers=CHOSEN, fed=True, idle=True),
    2: Scope(2),
    3: Scope(3, output_lasts=False, strays=False),
}
LIMITED_SCOPES = {
    1: Scope(1, fail_fast=(True,), leftovers=CHOSEN, limits=LIMITS),
    2: Scope(2, output_lasts=False, strays=False, limits=LIMITS),
}

_BRIEF = {"fail_fast": (False,), "output_lasts": False}
SPECIAL_SCOPES = {
    "a substituted command": Scope(2, leftovers=CHOSEN, substituted=1, **_BRIEF),
    "a substituted pipeline": Scope(3, strays=False, substituted=2, **_BRIEF),
    "a function": Scope(2, strays=False, functions=(0,), **_BRIEF),
    "only the stages told": Scope(2, (True,), output_lasts=False, stages_only=True),
    "a standard call": Scope(1, (True,), (CleanupScope.NOTHING,), fed=True, waits_for_pipes=True),
    "a block that is left": Scope(2, output_lasts=False, strays=False, winds_down=True),
    "an unidentified orphan": Scope(1, (True,), output_lasts=False, unidentified=True),
    "a lost spawn": Scope(1, (True,), output_lasts=False, loses_spawns=True),
    "a lost spawn in a pipeline": Scope(2, (True,), output_lasts=False, loses_spawns=True),
    "an atomic file": Scope(1, (True,), atomic=True, holders=True, stop_reasons=tuple(StopReason)),
    "jobs by default": Scope(1, (True,), BY_DEFAULT, holders=True),
    "each reason to stop": Scope(
        1, (True,), BY_DEFAULT, holders=True, winds_down=True, stop_reasons=tuple(StopReason)
    ),
    "jobs and a substituted command": Scope(
        2, leftovers=BY_DEFAULT, substituted=1, holders=True, **_BRIEF
    ),
    "an attempt": Scope(
        1, (True,), (*BY_DEFAULT, CleanupScope.NOTHING), output_lasts=False, retries=True
    ),
    "remote jobs": Scope(
        1, (True,), BY_DEFAULT, output_lasts=False, strays=False, remote=(0,), holders=True
    ),
    "a remote stage": Scope(2, output_lasts=False, strays=False, remote=(0,)),
    "a remote consumer": Scope(2, strays=False, remote=(1,), **_BRIEF),
}

_METERED = Scope(1, (True,), output_lasts=False, strays=False)
METER_SCOPES = {
    "an idle limit": _METERED._replace(idle=True),
    "resource limits": _METERED._replace(limits=LIMITS),
    "both": _METERED._replace(idle=True, limits=LIMITS),
}


def starting_states(scope):
    ok_codes = ((0,),) * scope.stages
    for fail_fast, leftovers in product(scope.fail_fast, scope.leftovers):
        policy = Policy(ok_codes, 1, scope.fed, fail_fast, FUTURE, FUTURE, 15, leftovers)
        shared = ("limits", "substituted", "functions", "stages_only", "waits_for_pipes", "remote")
        policy = policy._replace(**{name: getattr(scope, name) for name in shared})
        policy = policy._replace(
            atomic_outputs=(0,) if scope.atomic else (),
            chose_leftovers=leftovers in CHOSEN,
            has_attempts_left=scope.retries,
        )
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
        if strays_told and index <= state.policy.last:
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
        due = state._replace(tree=state.tree._replace(search_at=PAST))
        timers.append(due)
        if state.execs_by not in (None, PAST):
            timers.append(due._replace(execs_by=PAST))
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


REMOTE_ENDS = (
    (0, RemoteEnd()),
    (1, RemoteEnd()),
    (0, RemoteEnd(RemoteTree.LEFT)),
    (None, RemoteEnd(RemoteTree.UNCONFIRMED, lost=True)),
    (None, RemoteEnd(refused=True)),
)
REMOTE_CUTS = (
    (0, RemoteEnd(RemoteTree.LEFT, cut=frozenset({0}))),
    (0, RemoteEnd(cut=frozenset({0}), stopped_a_job=True)),
)


def other_moves(scope, books, state):
    """What the children and the caller may do, or never do."""
    for event in AT_ANY_TIME:
        yield state, event
    running, late = state.phase is RunPhase.RUNNING, overdue(state)
    if state.phase is RunPhase.KILLING:
        yield state._replace(phase_ends=PAST), events.Tick(NOW, overloaded_until=FUTURE)
    for reason in scope.stop_reasons:
        yield state, events.Stopped(NOW, reason)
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
        if scope.loses_spawns:
            yield state, events.SpawnFailed(NOW, books.spawned, may_have_started=True)
    for stage in range(books.spawned):
        if stage in scope.remote:
            for when, (code, end) in product(
                [state, *late], REMOTE_ENDS + REMOTE_CUTS * scope.holders
            ):
                yield when, events.Exited(NOW, stage, code, False, remote=end)
        elif running and stage not in books.reaped:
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
        for stage, holds in product((None, *range(books.spawned)), (True, None)):
            answers += [(events.FoundProcess(STRAY, stage, holds),)] * scope.holders
        if not books.spawned:
            answers.append((events.FoundProcess(STRAY, None),))  # It is the lost spawn.
        elif scope.strays:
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
    _require_an_end(numbers, ending, unaided_from)
    return len(numbers), steps


def _require_an_end(numbers, ending, unaided_from):
    can_end = set(ending)
    while ending:
        earlier = set(unaided_from[ending.pop()]) - can_end
        can_end |= earlier
        ending += earlier
    stuck = [node for node, number in numbers.items() if number not in can_end]
    assert not stuck, f"cannot reach the end: {stuck[0]}"


# A run together with its meter


class Metered(NamedTuple):
    """One state of a run and its meter, with the referee's books for each."""

    books: Books
    state: State
    meter_books: MeterBooks
    meter: metering.MeterState


PACE = pace_from(NOW)
ACTIVE, GONE_IDLE = events.Sampled(NOW, NOW, Work()), events.Sampled(NOW, -FUTURE, Work())
SAMPLES = (
    metering.SampleTaken(NOW, None, AT_THE_LIMITS),
    metering.SampleTaken(NOW, AT_THE_LIMITS, AT_THE_LIMITS),
    metering.SampleTaken(NOW, AT_THE_LIMITS, AT_THE_LIMITS, announces_changes=True),
    metering.SampleTaken(NOW, AT_THE_LIMITS, TOO_MUCH_MEMORY),
)
SEEN_BY_THE_METER = (
    events.Cancelled(NOW),
    events.Aborted(NOW, Outcome.FAILED),
    events.BudgetMoved(NOW, None),
    events.BudgetMoved(NOW, BINDING_BUDGET),
)
"""One event for each way in which the caller can change a run's phase, cause or deadline."""


def step_run(node, event):
    """As the executor does it: the meter is shown each step that the run's reducer takes."""
    before = _quiet_for_long(node.state) if event == GONE_IDLE else node.state
    after, effects = without_reading_blanks(step, before, event)
    books = check_step(node.books, before, event, after, effects)
    return step_meter(node._replace(books=books, state=after), metering.RunStepped(NOW))


def step_meter(node, event):
    """As the engine's meter does it: what it passes on goes to the run's reducer at once."""
    run = _quiet_for_long(node.state) if event == GONE_IDLE else node.state
    meter, effects = without_reading_blanks(metering.step, node.meter, run, event)
    meter_books = check_meter_step(node.meter_books, run, node.meter, event, meter, effects)
    node = node._replace(meter_books=meter_books, meter=meter)
    for effect in effects:
        if isinstance(effect, events.Sampled):
            node = step_run(node, effect)
        elif effect is MeterAction.REPORT_USE:
            use = event.most if isinstance(event, metering.SampleTaken) else TOO_MUCH_MEMORY
            node = step_run(node, events.Measured(NOW, use))
    return node


def _quiet_for_long(state):
    if state.idle is BLANK:
        return state
    return state._replace(idle=state.idle._replace(progress_at=-FUTURE))


def metered_moves(scope, node):
    """Each move, as whether it needs no help, who takes the step, the state and the event."""
    books, state, meter_books, meter = node
    for due, event in own_moves(state):
        yield True, step_run, node._replace(state=due), event
    for timer in ("sample_at", "snapshot_at", "release_at"):
        due = meter._replace(**{timer: PAST})
        if getattr(meter, timer) is not None and metering.next_tick(due) == PAST:
            yield True, step_meter, node._replace(meter=due), metering.TimerFired(NOW)

    run_events = [*SEEN_BY_THE_METER]
    if not books.reaped:
        run_events += [events.Exited(NOW, 0, code, lingers=True) for code in (0, 1)]
        run_events += [events.Exited(NOW, 0, 0, False, TOO_MUCH_CPU)] if scope.limits else []
    if books.searching:
        run_events.append(events.Searched(NOW, state.tree.scope, ()))
    for event in run_events:
        yield False, step_run, node, event

    answers = []
    if MeterAction.TAKE_SAMPLE in meter_books.awaited:
        answers += SAMPLES
    if MeterAction.AWAIT_CHANGE in meter_books.awaited:
        answers.append(metering.TreeChanged(NOW))
    if MeterAction.TAKE_SNAPSHOT in meter_books.awaited:
        answers += [metering.SnapshotTaken(NOW, complete) for complete in (True, False)]
    may_be_asked = scope.idle and (state.idle is BLANK or state.idle.check_at is None)
    if may_be_asked and GONE_IDLE not in meter_books.owed:
        answers += [ACTIVE, GONE_IDLE]
    for event in answers:
        yield False, step_meter, node, event


def timeless_metered(node):
    meter = node.meter
    times = {
        name: FUTURE - 2  # This is before any deadline.
        for name in ("sample_at", "snapshot_at", "release_at")
        if getattr(meter, name) is not None
    }
    meter = meter._replace(pace=meter.pace and PACE, **times)
    return Metered(*forgetful(node.books, timeless(node.state)), node.meter_books, meter)


def search_with_meter(scope):
    """The number of states and of steps of a one-stage run with its meter, from the spawn on."""
    (state,) = starting_states(scope)
    books, state, _ = refereed_step(Books(), state, events.Begun(NOW))
    node = Metered(books, state, MeterBooks(), metering.MeterState())
    node = step_run(node, events.Spawned(NOW, 0, pid_of(0)))
    nodes = [timeless_metered(step_run(node, events.OutputEnded(NOW, 0, True)))]
    numbers = {nodes[0]: 0}
    unaided_from, ending, steps, sent = defaultdict(list), [], 0, {metering.RunStepped}
    for number, node in enumerate(nodes):
        if node.state.phase is RunPhase.FINISHED:
            ending.append(number)
            continue
        for unaided, take_step, before, event in metered_moves(scope, node):
            steps += 1
            sent.add(type(event))
            after = take_step(before, event)
            check_meter_at_rest(after.meter_books, after.state, after.meter)
            successor, known = timeless_metered(after), len(numbers)
            if (reached := numbers.setdefault(successor, known)) == known:
                nodes.append(successor)
            if unaided:
                unaided_from[reached].append(number)
    if scope.idle and scope.limits:
        unsent = [kind.__name__ for kind in get_args(metering.MeterEvent) if kind not in sent]
        assert not unsent, f"never sent: {', '.join(unsent)}"
    _require_an_end(numbers, ending, unaided_from)
    return len(numbers), steps


if __name__ == "__main__":
    for count in SCOPES:
        print(count, "stages: {:,} states, {:,} steps".format(*explore(count)), flush=True)
    for count, scope in LIMITED_SCOPES.items():
        print(count, "stages, limits: {:,} states, {:,} steps".format(*search(scope)), flush=True)
    for name, scope in SPECIAL_SCOPES.items():
        print(name + ": {:,} states, {:,} steps".format(*search(scope)), flush=True)
    for name, scope in METER_SCOPES.items():
        print(f"a meter, {name}:", "{:,} states, {:,} steps".format(*search_with_meter(scope)))
