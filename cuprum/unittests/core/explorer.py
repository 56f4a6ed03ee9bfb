"""Visits every state that the reducer can reach, with time reduced to which timer fires next.

``python -m cuprum.unittests.core.explorer`` prints the counts.
"""

from collections import defaultdict
from itertools import product

from cuprum._core import events
from cuprum._core.effects import Action
from cuprum._core.idle import Work, watch_from
from cuprum._core.reducer import next_tick
from cuprum._core.state import (
    Outcome,
    PipePhase,
    Policy,
    Reach,
    RunPhase,
    Stage,
    StagePhase,
    initial,
)
from cuprum._core.timeouts import Clock, Limit, TimeoutPayload
from cuprum.unittests.core.referee import Books, pid_of, refereed_step

NOW, PAST, FUTURE = 0, -1, 10**12
STRAY = 999
LIMIT = Limit(Clock.TIMEOUT, 1, FUTURE)
OVERDUE = LIMIT._replace(expires_at=PAST)
IDLE = watch_from(FUTURE, False, NOW)
PAYLOAD = TimeoutPayload(LIMIT, NOW)


def starting_states(stages):
    """Input, the idle watch and the other ``leftovers`` values act on a run as a whole, so they are
    tried with one stage; ``fail_fast`` needs more than one."""
    alone = stages == 1
    choices = product([True], Reach) if alone else product([True, False], [Reach.GROUPS])
    for fail_fast, leftovers in choices:
        policy = Policy(((0,),) * stages, 1, alone, fail_fast, FUTURE, FUTURE, 15, leftovers)
        yield initial(policy, LIMIT, IDLE if alone else None)


def timeless(state):
    """Every armed timer lies in the future."""
    tree = state.tree
    return state._replace(
        timeout=LIMIT,
        idle=state.idle and IDLE._replace(check_at=state.idle.check_at and FUTURE),
        phase_ends=None if state.phase_ends is None else FUTURE,
        tree=tree._replace(search_at=None if tree.search_at is None else FUTURE, search_gap=1),
        fired=state.fired and LIMIT,
        payload=state.payload and PAYLOAD,
    )


def forgetful(books, state):
    """Blank the history that has been checked and that no later transition reads, so that states
    which differ only in it are one. What is struck from the books stays forbidden by other rules.
    """
    struck = {(Action.FLUSH_OUTPUT, 0)} if (Action.CLOSE_OUTPUT, 0) in books.done else set()
    if not books.launching(state):
        struck.add((Action.WITHDRAW, 0))
    stages = list(state.stages)
    for index in books.reaped:
        told = index == 0 and stages[0].terminated and state.phase is RunPhase.STOPPING
        stages[index] = Stage(StagePhase.EXITED, pid_of(index), None, told)
        struck |= (
            {(Action.KILL, index)} if told else {(Action.KILL, index), (Action.TERMINATE, index)}
        )
    over = state.phase.value > RunPhase.STOPPING.value
    if over:
        struck.add((Action.TERMINATE_STRAY, STRAY))
    cause = state.cause if state.cause in (None, Outcome.TIMED_OUT) else Outcome.FAILED
    books = books._replace(
        done=books.done - struck,
        ended_well=frozenset(),
        cause=cause,
        blamed=None,
    )
    return books, state._replace(
        stages=tuple(stages),
        outputs=(PipePhase.CLOSED,) if state.outputs == (PipePhase.CUT,) else state.outputs,
        idle=state.idle if state.phase.value <= RunPhase.RUNNING.value else None,
        cause=cause,
        failed_stage=None,
        cancelled=state.cancelled or over,
        overran=False,
        waiter_left=False,
    )


def own_moves(state):
    """What happens with no help from any child: timers, and the executor's own answers."""
    yield state, events.Begun(NOW)
    timers = [state._replace(timeout=OVERDUE)]
    if state.phase_ends is not None:
        timers.append(state._replace(phase_ends=PAST))
    if state.tree.search_at is not None:
        timers.append(state._replace(tree=state.tree._replace(search_at=PAST)))
    if state.idle and state.idle.check_at:
        timers.append(state._replace(idle=state.idle._replace(check_at=PAST)))
    for due in timers:
        if next_tick(due) == PAST:
            yield due, events.Tick(NOW)
    if state.outputs[0] is PipePhase.CLOSING:
        yield state, events.OutputEnded(NOW, 0, False)


def other_moves(books, state):
    overdue = state._replace(timeout=OVERDUE)
    running = state.phase is RunPhase.RUNNING
    yield overdue, events.Begun(NOW)
    yield state, events.Tick(NOW)
    if books.launching(state):
        yield state, events.Spawned(NOW, books.spawned, pid_of(books.spawned))
        yield state, events.SpawnFailed(NOW, books.spawned)
    for stage in range(books.spawned):
        yield state, events.Exited(NOW, stage, 1, False)
        if running and stage not in books.reaped:
            for when, code, lingers in product((state, overdue), (0, 1, -13), (False, True)):
                yield when, events.Exited(NOW, stage, code, lingers)
    yield state, events.OutputEnded(NOW, 0, True)
    yield state, events.InputEnded(NOW)
    yield state, events.Cancelled(NOW)
    yield state, events.Stopped(NOW)
    yield state, events.Aborted(NOW, Outcome.OUTPUT_LIMIT)
    if state.idle and running:
        for progress_at in (NOW, -FUTURE):
            idle = state.idle._replace(progress_at=progress_at)
            yield state._replace(idle=idle), events.Sampled(NOW, progress_at, Work())
    if books.searching:
        leader = events.FoundProcess(pid_of(0), 0)
        for found in (
            None,
            (),
            (leader, events.FoundProcess(STRAY, None)),
            (events.FoundProcess(STRAY, 0),),
        ):
            yield state, events.Searched(NOW, state.tree.reach, found)
        yield state, events.Searched(NOW, Reach.GROUPS, ())


def explore(stages, on_step=None):
    """The number of states and of steps. It fails unless every state reaches the end unaided."""
    waiting = [(Books(), state) for state in starting_states(stages)]
    numbers = {node: number for number, node in enumerate(waiting)}
    unaided_from, ending, steps = defaultdict(list), [], 0
    while waiting:
        books, state = node = waiting.pop()
        number = numbers[node]
        if state.phase is RunPhase.FINISHED:
            ending.append(number)
        for unaided, moves in ((True, own_moves(state)), (False, other_moves(books, state))):
            for before, event in moves:
                steps += 1
                new_books, after, _ = refereed_step(books, before, event)
                if after is before and new_books == books:
                    continue
                if on_step:
                    on_step(before, event, after)
                successor, known = forgetful(new_books, timeless(after)), len(numbers)
                if (reached := numbers.setdefault(successor, known)) == known:
                    waiting.append(successor)
                if unaided:
                    unaided_from[reached].append(number)
    can_end = set(ending)
    while ending:
        earlier = set(unaided_from[ending.pop()]) - can_end
        can_end |= earlier
        ending += earlier
    stuck = [node for node, number in numbers.items() if number not in can_end]
    assert not stuck, f"cannot reach the end: {stuck[0]}"
    return len(numbers), steps


if __name__ == "__main__":
    for count in (1, 2, 3):
        print(count, "stages: {:,} states, {:,} steps".format(*explore(count)), flush=True)
