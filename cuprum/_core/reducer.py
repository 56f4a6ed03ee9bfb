"""The life of a run: ``step(state, event) -> (state, effects)``.

A run only moves forward, and may skip phases:

    RUNNING    stages are starting or at work; the deadline and the idle watch apply
    DRAINING   the main pipeline has ended by itself; pipes, background jobs and substituted stages
               get ``drain``, within the deadline
    STOPPING   what is left has been told to stop, and gets ``grace``
    KILLING    what is left has been killed; it and the pipes get ``drain``
    FINISHED

Each phase is entered once and has one timer, so a run ends by ``deadline + grace + drain``.

A stage only moves forward too. A termination is emitted only by the move from RUNNING to
TERMINATING, and a kill only by the move out of TERMINATING, so neither can happen twice, nor after
the stage was reaped. (A spawn that returns after we gave up on it is killed on arrival.)

The stages form a tree: the main pipeline, and after it those whose output was substituted for an
argument. We hold a write end of each pipe, and close it only when its producer has ended well (or
has ended at all, if the caller has turned ``fail_fast`` off). So the reducer need not know who
reads a pipe in order to keep every reader from a false end.

A run that ends by itself may leave background jobs. By default they run on, unless one of them
still holds the run's output after ``drain``. Then all of them are stopped, since they may be a
pipeline whose other members would take the holder's death for the end of their input.

The first cause is the outcome. Timers fire only on a Tick, and the executor reports a run's exits
before its ticks and cancellations, so a finished result is not thrown away.

An event handler records a fact. ``_advance`` then draws the conclusions that need no timer.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from cuprum._core import events
from cuprum._core.deadlines import Clock, Deadline, earliest, resolve_timeout_payload, soonest
from cuprum._core.events import Action, Effect
from cuprum._core.idle import judge
from cuprum._core.limits import Excess, excess
from cuprum._core.state import (
    CleanupScope,
    Outcome,
    PipePhase,
    RunPhase,
    Stage,
    StagePhase,
    State,
    Tree,
    TreePhase,
)

FIRST_SEARCH_GAP = 5_000_000
LONGEST_SEARCH_GAP = 160_000_000
TIME_TO_EXEC = 50_000_000
"""A process whose pid we lost is known by its mark, which it shows only after its exec."""
BROKEN_PIPE_CODES = (-13, 141)

_SIGNALLABLE = (StagePhase.RUNNING, StagePhase.TERMINATING, StagePhase.KILLING)
_UNFINISHED = (StagePhase.PENDING, *_SIGNALLABLE)
_TREE_SETTLED = (TreePhase.GONE, TreePhase.ABANDONED)
_NO_TREE = Tree(TreePhase.GONE)

_T = TypeVar("_T")
_Out: TypeAlias = list[Effect]


def step(state: State, event: events.Event) -> tuple[State, tuple[Effect, ...]]:
    out: _Out = []
    state = _HANDLERS[type(event)](state, event, out)
    return _advance(state, event.now, out), tuple(out)


def next_tick(state: State) -> int | None:
    """When the run next needs a Tick."""
    if state.phase is RunPhase.RUNNING:
        end = soonest(_deadline(state), state.stop_at)
        return end if state.idle is None else soonest(end, state.idle.check_at)
    if state.phase in (RunPhase.NEW, RunPhase.FINISHED):
        return None
    return soonest(_phase_ends(state), _search_time(state))


# Starting


def _on_begun(state: State, event: events.Begun, out: _Out) -> State:
    if state.phase is not RunPhase.NEW:
        return state
    if _due(_deadline(state), event.now):
        return _time_out(state, _earliest_limit(state), event.now, out)
    if state.idle and state.idle.window <= 0:
        return _time_out(state, Deadline(Clock.IDLE, state.idle.window, event.now), event.now, out)
    out.append(Effect(Action.LAUNCH))
    return state._replace(phase=RunPhase.RUNNING)


def _on_spawned(state: State, event: events.Spawned, out: _Out) -> State:
    index = event.stage
    stage = state.stages[index]
    awaited = stage.phase in (StagePhase.PENDING, StagePhase.ABANDONED) and stage.pid is None
    if not awaited or state.phase is RunPhase.NEW:
        return state
    if index == 0:
        state = _open_pipes(state)
    if stage.phase is StagePhase.ABANDONED:  # The spawn took so long that we gave up on it.
        out.append(Effect(Action.KILL, index))
        state = _with_stage(state, index, stage._replace(pid=event.pid, killed=True))
        # It has had time to start a daemon, which no search so far has looked for.
        state = _search_after_giving_up(state, event.now)
        if state.phase is RunPhase.FINISHED:
            out.append(Effect(Action.RELEASE, index))
            state = _close_write_ends(state, out)
        return _flush_outputs(state, out)
    state = _with_stage(state, index, Stage(StagePhase.RUNNING, event.pid))
    if state.phase is RunPhase.RUNNING:
        return _end_of_work(state, event.now, out) if _work_is_over(state) else state
    state = _terminate_stages(state, out)
    if state.phase is RunPhase.KILLING:
        state = _kill_stages(state, out)
    return state


def _open_pipes(state: State) -> State:
    policy = state.policy
    held = map(policy.holds_pipe, range(len(state.write_ends)))
    return state._replace(
        outputs=(PipePhase.OPEN,) * policy.outputs,
        write_ends=tuple(PipePhase.OPEN if each else PipePhase.UNOPENED for each in held),
    )


def _on_spawn_failed(state: State, event: events.SpawnFailed, out: _Out) -> State:
    stage = state.stages[event.stage]
    if stage.phase is StagePhase.ABANDONED and stage.pid is None:
        # The run gave up while this spawn was under way, but must still look for what it started.
        if event.may_have_started and not state.lost_a_spawn:
            return _search_after_giving_up(state._replace(lost_a_spawn=True), event.now)
        return state
    if state.phase is RunPhase.NEW or not _launching(state):
        return state
    state = _record_failure(_never_start(state), Outcome.SPAWN_FAILED, event.stage)
    if event.may_have_started:
        state = state._replace(lost_a_spawn=True, execs_by=event.now + TIME_TO_EXEC)
    return _stop_everything(state, event.now, out)


def _search_after_giving_up(state: State, now: int) -> State:
    tree = state.tree._replace(phase=TreePhase.ABANDONED, scope=CleanupScope.EVERYTHING)
    return state._replace(tree=tree._replace(search_at=now))


def _never_start(state: State) -> State:
    skipped = Stage(StagePhase.NOT_STARTED)
    stages = tuple(skipped if s.phase is StagePhase.PENDING else s for s in state.stages)
    return state._replace(stages=stages)


# Ending by itself


def _on_exited(state: State, event: events.Exited, out: _Out) -> State:
    index = event.stage
    stage = state.stages[index]
    if stage.phase not in _SIGNALLABLE:
        return state
    exited = Stage(
        StagePhase.EXITED, stage.pid, event.returncode, stage.terminated, stage.killed, event.remote
    )
    state = _with_stage(state, index, exited)
    ended_well = _ended_well(state, index, event.returncode, event.reader_left)
    if state.phase is RunPhase.DRAINING and ended_well:
        return _close_stage_pipe(state, index, out)
    if state.phase is not RunPhase.RUNNING:
        # We asked for this exit, or nobody reads the stage's output, so it is not a failure.
        return state
    if passed := excess(state.policy.limits, event.use):
        # The limit was passed before the exit, so it is the first cause.
        return _exceed(state, passed, event.now, out)
    if event.remote is not None and (event.remote.lost or event.remote.refused):
        # This is no program's failure, so ``fail_fast=False`` does not let the others go on.
        cause = Outcome.SPAWN_FAILED if event.remote.refused else Outcome.FAILED
        return _stop_everything(_record_failure(state, cause, index), event.now, out)
    if event.lingers:
        state = state._replace(tree=state.tree._replace(scope=CleanupScope.GROUPS))
    return state if _awaits_pipes(state) else _judge_exit(state, index, ended_well, event.now, out)


def _judge_exit(state: State, index: int, ended_well: bool, now: int, out: _Out) -> State:
    overran = _is_overdue(state, now)
    ends_the_others = not ended_well and state.policy.fails_fast(index)
    if not ended_well:
        state = _record_failure(state, Outcome.FAILED, index)
    if not ends_the_others and not overran:
        state = _close_stage_pipe(state, index, out)
    if _work_is_over(state):
        return _end_of_work(state, now, out)
    if ends_the_others:
        return _stop_everything(state._replace(overran=overran), now, out)
    return state


def _awaits_pipes(state: State) -> bool:
    return state.policy.waits_for_pipes and PipePhase.OPEN in (*state.outputs, *state.write_ends)


def _after_pipe_ended(state: State, now: int, out: _Out) -> State:
    """Under ``waits_for_pipes``, a stage's exit is judged only now that its last pipe has ended."""
    waited = state.phase is RunPhase.RUNNING and state.policy.waits_for_pipes
    if waited and _work_is_over(state) and not _awaits_pipes(state):
        ended_well = _ended_well(state, 0, state.stages[0].returncode, reader_left=False)
        return _judge_exit(state, 0, ended_well, now, out)
    return state


def _work_is_over(state: State) -> bool:
    main = state.stages[: state.policy.last + 1]
    return not _launching(state) and not any(stage.phase in _UNFINISHED for stage in main)


def _end_of_work(state: State, now: int, out: _Out) -> State:
    if _is_overdue(state, now):
        state = state._replace(overran=True)
        if state.cause is None:
            return _time_out(state, _earliest_limit(state), now, out)
    return _start_draining(state, now, out)


def _ended_well(state: State, index: int, returncode: int | None, reader_left: bool) -> bool:
    """A broken pipe is no failure if the stage's reader had had enough, as in ``yes | head``. While
    that reader is still there, some other pipe broke, and the stage's output is cut short."""
    if returncode in state.policy.ok_codes[index]:
        return True
    return index != state.policy.last and reader_left and returncode in BROKEN_PIPE_CODES


def _record_failure(state: State, cause: Outcome, index: int) -> State:
    return state if state.cause else state._replace(cause=cause, failed_stage=index)


def _start_draining(state: State, now: int, out: _Out) -> State:
    scope, unread = state.policy.leftovers, _any_unfinished(state)
    lingers = state.tree.scope is CleanupScope.GROUPS
    if unread:
        out.append(Effect(Action.CLOSE_READ_ENDS))
    is_failed_attempt = state.cause is not None and state.policy.has_attempts_left
    if is_failed_attempt:
        # Nothing of a failed attempt may run beside the next one, whatever ``leftovers`` says.
        scope = CleanupScope.EVERYTHING
    elif scope in (CleanupScope.HOLDERS, CleanupScope.GROUPS):
        # Unless a stage's group has outlived it there are no jobs, so a clean run needs no search.
        scope = CleanupScope.GROUPS if unread or lingers else CleanupScope.NOTHING
    tree = _search_soon(Tree(scope=scope, may_hold_pipes=lingers), now)
    if is_failed_attempt:  # There is usually nothing to find, and the next attempt is waiting.
        tree = tree._replace(search_at=now)
    return state._replace(
        phase=RunPhase.DRAINING,
        phase_ends=_after(now, state.policy.drain),
        tree=_NO_TREE if scope is CleanupScope.NOTHING else tree,
        exited_at=None if unread else now,
        stop_reason=None,
    )


def _end_drain(state: State, now: int, out: _Out) -> State:
    return _start_stopping(_terminate_stages(_flush_outputs(state, out), out), now)


# Being ended


def _on_cancelled(state: State, event: events.Cancelled, out: _Out) -> State:
    if state.phase is RunPhase.FINISHED:
        return state
    if state.cancelled:
        return _start_killing(state, event.now, out) if state.phase is RunPhase.STOPPING else state
    state = state._replace(cancelled=True, waiter_left=True)
    if state.phase is RunPhase.RUNNING and event.signal is not None:
        state = state._replace(signal=event.signal)
    return _end_on_request(state, Outcome.CANCELLED, event.now, out)


def _on_stopped(state: State, event: events.Stopped, out: _Out) -> State:
    if state.phase in (RunPhase.NEW, RunPhase.RUNNING, RunPhase.DRAINING):
        state = state._replace(stop_reason=event.reason)
    return _end_on_request(state, Outcome.STOPPED, event.now, out)


def _on_wind_down(state: State, event: events.WindDown, out: _Out) -> State:
    if state.phase is RunPhase.NEW:
        return _on_stopped(state, events.Stopped(*event), out)
    if state.phase is RunPhase.RUNNING and state.stop_at is None:
        stop_at = _after(event.now, state.policy.grace)
        return state._replace(stop_at=stop_at, stop_reason=event.reason)
    return state


def _end_on_request(state: State, cause: Outcome, now: int, out: _Out) -> State:
    if state.phase is RunPhase.DRAINING:
        return _end_drain(state, now, out)
    if state.phase in (RunPhase.NEW, RunPhase.RUNNING):
        return _end_early(state, cause, now, out)
    return state


def _on_aborted(state: State, event: events.Aborted, out: _Out) -> State:
    if state.phase is RunPhase.FINISHED:
        return state
    return _end_early(state, event.cause, event.now, out)


def _on_waiter_left(state: State, event: events.WaiterLeft, out: _Out) -> State:
    return state if state.phase is RunPhase.FINISHED else state._replace(waiter_left=True)


def _time_out(state: State, limit: Deadline | None, now: int, out: _Out) -> State:
    if state.cause is None:
        state = state._replace(fired=limit)
    return _end_early(state, Outcome.TIMED_OUT, now, out)


def _on_measured(state: State, event: events.Measured, out: _Out) -> State:
    if state.phase not in (RunPhase.RUNNING, RunPhase.DRAINING, RunPhase.STOPPING):
        return state
    passed = excess(state.policy.limits, event.use)
    return state if passed is None else _exceed(state, passed, event.now, out)


def _exceed(state: State, passed: Excess, now: int, out: _Out) -> State:
    """Kill at once. During a grace, the tree could go on using more than it is allowed."""
    if state.cause is None:
        state = state._replace(exceeded=passed)
    return _start_killing(_end_early(state, Outcome.RESOURCE_LIMIT, now, out), now, out)


def _end_early(state: State, cause: Outcome, now: int, out: _Out) -> State:
    return _stop_everything(state._replace(cause=state.cause or cause), now, out)


def _stop_everything(state: State, now: int, out: _Out) -> State:
    if state.phase in (RunPhase.STOPPING, RunPhase.KILLING):
        return state
    if state.phase is RunPhase.NEW:
        state = _never_start(state)
    elif _launching(state):
        out.append(Effect(Action.WITHDRAW))
    tree = Tree(scope=CleanupScope.EVERYTHING, searching=state.tree.searching)
    return _start_stopping(_terminate_stages(state._replace(tree=tree), out), now)


def _start_stopping(state: State, now: int) -> State:
    return state._replace(
        phase=RunPhase.STOPPING,
        phase_ends=_after(now, state.policy.grace),
        tree=_search_soon(state.tree, now),
    )


def termination_targets(phases: Sequence[StagePhase], failed_stage: int | None) -> frozenset[int]:
    """The running stages: never the failed one, a finished one, or one already told to stop."""
    return frozenset(
        index
        for index, phase in enumerate(phases)
        if phase is StagePhase.RUNNING and index != failed_stage
    )


def _terminate_stages(state: State, out: _Out) -> State:
    phases = [stage.phase for stage in state.stages]
    for index in sorted(termination_targets(phases, state.failed_stage)):
        out.append(Effect(Action.TERMINATE, index))
        terminating = state.stages[index]._replace(phase=StagePhase.TERMINATING, terminated=True)
        state = _with_stage(state, index, terminating)
    return state


def _start_killing(state: State, now: int, out: _Out) -> State:
    state = _kill_strays(_kill_stages(state, out), out)
    return state._replace(
        phase=RunPhase.KILLING,
        phase_ends=_after(now, state.policy.drain),
        tree=_search_soon(state.tree, now),
    )


def _kill_stages(state: State, out: _Out) -> State:
    for index, stage in enumerate(state.stages):
        if stage.phase is StagePhase.TERMINATING:
            out.append(Effect(Action.KILL, index))
            state = _with_stage(state, index, stage._replace(phase=StagePhase.KILLING, killed=True))
    return state


def _give_up(state: State, now: int, out: _Out) -> State:
    """Stop waiting for what has survived the kill, so that the run still ends in bounded time."""
    for index, stage in enumerate(state.stages):
        if stage.phase in _UNFINISHED:
            state = _with_stage(state, index, stage._replace(phase=StagePhase.ABANDONED))
    if state.tree.phase not in _TREE_SETTLED:
        # The caller gets its result now, but searches go on for as long as they find anything new.
        state = state._replace(tree=state.tree._replace(phase=TreePhase.ABANDONED, search_at=now))
    return _flush_outputs(state, out)


# Time


def _on_tick(state: State, event: events.Tick, out: _Out) -> State:
    now = event.now
    if state.phase is RunPhase.RUNNING:
        if _due(_deadline(state), now):
            return _time_out(state, _earliest_limit(state), now, out)
        if _due(state.stop_at, now):
            return _end_early(state, Outcome.STOPPED, now, out)
        if state.idle and _due(state.idle.check_at, now):
            out.append(Effect(Action.SAMPLE))
            return state._replace(idle=state.idle._replace(check_at=None))
    elif _due(_phase_ends(state), now):
        if state.phase is RunPhase.DRAINING:
            return _end_drain(state, now, out)
        if state.phase is RunPhase.STOPPING:
            return _start_killing(state, now, out)
        if state.phase is RunPhase.KILLING:
            strays = tuple(pid for pid in state.tree.strays if pid not in event.gone)
            return _give_up(state._replace(tree=state.tree._replace(strays=strays)), now, out)
    return state


def _on_sampled(state: State, event: events.Sampled, out: _Out) -> State:
    if state.phase is not RunPhase.RUNNING or state.idle is None:
        return state
    watch = judge(state.idle, event.now, event.active_at, event.work)
    if watch is None:
        return _time_out(state, Deadline(Clock.IDLE, state.idle.window, event.now), event.now, out)
    return state._replace(idle=watch)


def _on_budget_moved(state: State, event: events.BudgetMoved, out: _Out) -> State:
    return state._replace(budget=event.limit)


def _earliest_limit(state: State) -> Deadline | None:
    return earliest(state.timeout, state.budget)


def _deadline(state: State) -> int | None:
    limit = _earliest_limit(state)
    return limit.expires_at if limit else None


def _is_overdue(state: State, now: int) -> bool:
    deadline = _deadline(state)
    return deadline is not None and now > deadline


def _phase_ends(state: State) -> int | None:
    if state.phase is RunPhase.DRAINING:
        return soonest(state.phase_ends, _deadline(state))
    return state.phase_ends


# Strays


def _on_searched(state: State, event: events.Searched, out: _Out) -> State:
    """Signal the strays as the run's phase calls for, and search again until there are none."""
    if not state.tree.searching:
        return state
    gap = min(state.tree.search_gap * 2, LONGEST_SEARCH_GAP)
    tree = state.tree._replace(searching=False, search_at=event.now + gap, search_gap=gap)
    if tree.phase is not TreePhase.ABANDONED:
        tree = tree._replace(searched=event.found is not None and event.scope is tree.scope)
    if event.found is None or event.scope is not tree.scope:
        # The search failed, or the scope was widened while it was under way, so it proves nothing.
        return state._replace(
            tree=tree if tree.phase is not TreePhase.ABANDONED else _without_next_search(tree)
        )

    tree = tree._replace(unidentified=event.unidentified)
    leaders = [stage.pid for stage in state.stages]
    strays = [process for process in event.found if process.pid not in leaders]
    if tree.phase is TreePhase.ABANDONED:
        fresh = [stray.pid for stray in strays if stray.pid not in tree.killed]
        out.extend(Effect(Action.KILL_STRAY, pid) for pid in fresh)
        tree = tree._replace(killed=tree.killed.union(fresh), search_at=event.now)
        asked_meanwhile = state.tree.search_at is not None
        return state._replace(tree=tree if fresh or asked_meanwhile else _without_next_search(tree))

    has_leaders = len(strays) < len(event.found)
    if state.cause is None or tree.scope is not CleanupScope.EVERYTHING:
        tree = _note_holders(state, tree, strays)
        if _lets_jobs_run_on(state._replace(tree=tree)):
            strays = [stray for stray in strays if _is_still_awaited(state, stray)]
    if not strays and not has_leaders and not _any_unfinished(state):
        return state._replace(
            tree=_without_next_search(tree._replace(phase=TreePhase.GONE, strays=()))
        )

    if state.phase is RunPhase.STOPPING and tree.phase is TreePhase.UNTOUCHED:
        # Strays are terminated only once. A process that starts later may be part of the clean-up
        # that our signal asked for, so it is left alone until the kill.
        targets = tuple(stray.pid for stray in strays if _needs_own_signal(state, stray))
        out.extend(Effect(Action.TERMINATE_STRAY, pid) for pid in targets)
        tree = tree._replace(phase=TreePhase.TERMINATING, terminated=targets)
    if state.phase is RunPhase.STOPPING and _any_unfinished(state):
        # Another search could change nothing until the last stage exits or the grace ends.
        tree = _without_next_search(tree)
    state = state._replace(tree=tree._replace(strays=tuple(stray.pid for stray in strays)))
    return _kill_strays(state, out) if state.phase is RunPhase.KILLING else state


def _note_holders(state: State, tree: Tree, strays: Sequence[events.FoundProcess]) -> Tree:
    jobs = [stray for stray in strays if not _belongs_to_unread_stage(state, stray)]
    if state.phase is RunPhase.DRAINING:
        return tree._replace(may_hold_pipes=any(job.holds_output is not False for job in jobs))
    return tree._replace(stopped_a_holder=True) if any(job.holds_output for job in jobs) else tree


def _belongs_to_unread_stage(state: State, stray: events.FoundProcess) -> bool:
    """True if it works for a substituted command whose reader has left. Nobody wants its output."""
    if stray.stage is None or stray.stage <= state.policy.last:
        return False
    return state.stages[stray.stage].phase in _UNFINISHED or state.stages[stray.stage].terminated


def _lets_jobs_run_on(state: State) -> bool:
    if state.policy.leftovers is CleanupScope.HOLDERS:
        return state.tree.scope is not CleanupScope.EVERYTHING and not state.cut_off_a_job
    return state.policy.leftovers is state.tree.scope is CleanupScope.NOTHING


def _is_still_awaited(state: State, stray: events.FoundProcess) -> bool:
    """False for a job that has let go of the output, and so is none of the run's business.

    While a pipe is open we wait for every job, since one may be just about to hand it to a child.
    """
    has_open_pipe = PipePhase.OPEN in state.outputs
    return has_open_pipe or bool(stray.holds_output) or _belongs_to_unread_stage(state, stray)


def _needs_own_signal(state: State, stray: events.FoundProcess) -> bool:
    """False if the signal to a stage has covered it, since no process may be terminated twice."""
    if state.policy.stages_only:  # A stage that was told to stop winds its own workers down.
        return not any(stage.terminated for stage in state.stages)
    return stray.stage is None or not state.stages[stray.stage].terminated


def _kill_strays(state: State, out: _Out) -> State:
    tree = state.tree
    out.extend(Effect(Action.KILL_STRAY, pid) for pid in tree.strays if pid not in tree.killed)
    return state._replace(tree=tree._replace(killed=tree.killed.union(tree.strays)))


def _search_soon(tree: Tree, now: int) -> Tree:
    """Plan a search after a short wait, since most of a tree that was just signalled will go."""
    if tree.phase in _TREE_SETTLED:
        return tree
    return tree._replace(search_at=now + FIRST_SEARCH_GAP, search_gap=FIRST_SEARCH_GAP)


def _without_next_search(tree: Tree) -> Tree:
    return tree._replace(search_at=None)


def _search_time(state: State) -> int | None:
    """When the next search is due, or None if none is wanted or can be made yet."""
    tree = state.tree
    # A search that overlaps a spawn could miss all that the new stage starts.
    if tree.search_at is None or tree.searching or _launching(state):
        return None
    # A run that has given up gets no more ticks, so it cannot wait for a lost spawn's exec.
    if state.execs_by is None or tree.phase is TreePhase.ABANDONED:
        return tree.search_at
    return max(tree.search_at, state.execs_by)


# Pipes


def _on_output_ended(state: State, event: events.OutputEnded, out: _Out) -> State:
    if state.outputs[event.output] not in (PipePhase.OPEN, PipePhase.CLOSING):
        return state
    out.append(Effect(Action.CLOSE_OUTPUT, event.output))
    phase = PipePhase.CLOSED if event.complete else PipePhase.CUT
    state = state._replace(outputs=_put(state.outputs, event.output, phase))
    return _after_pipe_ended(state, event.now, out)


def _on_input_ended(state: State, event: events.InputEnded, out: _Out) -> State:
    return _after_pipe_ended(_close_write_end(state, 0, out), event.now, out)


def _flush_outputs(state: State, out: _Out) -> State:
    for index, phase in enumerate(state.outputs):
        if phase is PipePhase.OPEN:
            out.append(Effect(Action.FLUSH_OUTPUT, index))
            state = state._replace(outputs=_put(state.outputs, index, PipePhase.CLOSING))
    return state


def _close_write_end(state: State, index: int, out: _Out) -> State:
    if state.write_ends[index] is not PipePhase.OPEN:
        return state
    out.append(Effect(Action.CLOSE_WRITE_END, index))
    return state._replace(write_ends=_put(state.write_ends, index, PipePhase.CLOSED))


def _close_stage_pipe(state: State, stage: int, out: _Out) -> State:
    """Let the stage's reader see the end. The last stage of the main pipeline has no such pipe."""
    return state if stage == state.policy.last else _close_write_end(state, stage + 1, out)


def _close_write_ends(state: State, out: _Out) -> State:
    while PipePhase.OPEN in state.write_ends:
        state = _close_write_end(state, state.write_ends.index(PipePhase.OPEN), out)
    return state


# Conclusions


def _advance(state: State, now: int, out: _Out) -> State:
    if state.phase in (RunPhase.NEW, RunPhase.RUNNING):
        return state
    if state.exited_at is None and not _any_unfinished(state):
        state = _last_stage_ended(state, now)
    if _due(_search_time(state), now):
        out.append(Effect(Action.SEARCH))
        state = state._replace(tree=state.tree._replace(searching=True, search_at=None))
    settled = state.tree.phase in _TREE_SETTLED and not _any_unfinished(state)
    if state.phase is RunPhase.FINISHED or not settled:
        return state
    if PipePhase.OPEN not in state.outputs and PipePhase.CLOSING not in state.outputs:
        return _finish(_with_payload(state, now), out)
    if state.phase is RunPhase.STOPPING:
        # Every process has gone and only a pipe is open. That gets ``drain``, and not ``grace``.
        return _start_killing(state, now, out)
    return state


def _last_stage_ended(state: State, now: int) -> State:
    tree = state.tree
    if state.stages[0].pid is None and not state.lost_a_spawn:
        tree = _NO_TREE
    elif tree.phase not in _TREE_SETTLED:
        tree = _search_soon(tree, now)._replace(search_at=now)
    return _with_payload(state._replace(exited_at=now, tree=tree), now)


def _with_payload(state: State, now: int) -> State:
    """Record a timeout's details when the last stage ends, so that the clean-up that follows does
    not change the time of exit that the error reports."""
    if state.cause is not Outcome.TIMED_OUT:
        return state
    return state._replace(payload=resolve_timeout_payload(state.payload, state.fired, now))


def _finish(state: State, out: _Out) -> State:
    keep = _lets_jobs_run_on(state)
    for index, stage in enumerate(state.stages):
        if stage.pid is not None:
            if keep:
                out.append(Effect(Action.DISOWN, index))
            out.append(Effect(Action.RELEASE, index))
    # These are closed last, when no consumer is left to take half an input for the whole.
    state = _close_write_ends(state, out)
    out.append(Effect(Action.FINISH))
    return state._replace(phase=RunPhase.FINISHED)


# Helpers


def _any_unfinished(state: State) -> bool:
    return any(stage.phase in _UNFINISHED for stage in state.stages)


def _launching(state: State) -> bool:
    return state.stages[-1].phase is StagePhase.PENDING


def _with_stage(state: State, index: int, stage: Stage) -> State:
    return state._replace(stages=_put(state.stages, index, stage))


def _put(items: tuple[_T, ...], index: int, item: _T) -> tuple[_T, ...]:
    changed = [*items]
    changed[index] = item
    return tuple(changed)


def _due(when: int | None, now: int) -> bool:
    return when is not None and now >= when


def _after(now: int, duration: int | None) -> int | None:
    return None if duration is None else now + duration


_HANDLERS: dict[type, Callable[[State, Any, _Out], State]] = {
    events.Begun: _on_begun,
    events.Spawned: _on_spawned,
    events.SpawnFailed: _on_spawn_failed,
    events.Exited: _on_exited,
    events.OutputEnded: _on_output_ended,
    events.InputEnded: _on_input_ended,
    events.Tick: _on_tick,
    events.Cancelled: _on_cancelled,
    events.Stopped: _on_stopped,
    events.WindDown: _on_wind_down,
    events.Aborted: _on_aborted,
    events.WaiterLeft: _on_waiter_left,
    events.BudgetMoved: _on_budget_moved,
    events.Sampled: _on_sampled,
    events.Measured: _on_measured,
    events.Searched: _on_searched,
}
