"""The life of a run: ``step(state, event) -> (state, effects)``.

This file decides when to signal processes, when to close pipes and when a run is over. The
package's ``__init__.py`` explains the terms, such as stage, stray and search.

The phase of a run only moves forward, and may skip some of these:

    NEW        nothing has been started
    RUNNING    stages are starting or at work; the deadline and the idle timeout apply
    DRAINING   the main pipeline has ended by itself; pipes, background jobs and substituted stages
               get ``drain`` in which to end, but no longer than the deadline allows
    STOPPING   what is left has been terminated, and gets ``grace`` in which to exit
    KILLING    what is left has been killed; the processes and the pipes get ``drain`` to end
    FINISHED   the caller can have its result

Each phase is entered once and has one timer, so a run ends by ``deadline + grace + drain``. Only a
supervisor that is itself far behind its timers lets KILLING last longer, for a search's sake.

The phase of a stage only moves forward too. We terminate a stage only as it moves from RUNNING to
TERMINATING, and kill it only as it moves on to KILLING. So neither can happen twice, or after the
stage was reaped. (The exception is a spawn that returns after we gave up on it. That stage is
killed as soon as we hear of it.)

A stage must never take half of its input for the whole, as it would if the stage before it failed
and the pipe between them simply ended. So we hold a write end of each such pipe ourselves, and
close it only when the stage that writes it has succeeded (or has ended at all, if the caller has
turned ``fail_fast`` off). Otherwise the reader is stopped while it still waits for more. This works
for substituted stages too, and the reducer never needs to know which stage reads a pipe.

A run that ends by itself may leave background jobs. By default they run on, unless one of them
still holds the run's output open after ``drain``. Then all of them are stopped. Stopping only that
job would not be safe: the jobs may form a pipeline, whose other members would take its death for
the end of their input.

If several things go wrong, the first one is the run's outcome. Timers fire only on a Tick, and the
executor reports exits before it reports ticks and cancellations. So a stage that has finished is
never mistaken for one that had to be stopped.

Each event has a handler named ``_on_...``, which records what happened and responds to it.
``_advance`` then takes any further steps that need no timer. These functions return the new state,
and append their effects to the list ``out``.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, get_args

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
"""The first pause between searches for strays. It doubles each time, up to the longest."""
LONGEST_SEARCH_GAP = 160_000_000
TIME_TO_EXEC = 50_000_000
"""How long we give a process whose pid we lost to reach its ``exec``. We can find that process only
by its mark, which does not show in its environment before then."""
BROKEN_PIPE_CODES = (-13, 141)
"""Death by SIGPIPE, as Python reports it and as a shell does."""

_SIGNALLABLE = (StagePhase.RUNNING, StagePhase.TERMINATING, StagePhase.KILLING)
_UNFINISHED = (StagePhase.PENDING, *_SIGNALLABLE)
_TREE_SETTLED = (TreePhase.GONE, TreePhase.ABANDONED)
"""The phases in which a run no longer waits for its strays."""
_NO_TREE = Tree(TreePhase.GONE)

_T = TypeVar("_T")
_Out: TypeAlias = list[Effect]


def step(state: State, event: events.Event) -> tuple[State, tuple[Effect, ...]]:
    """Apply one event. Return the new state, and the effects to carry out in that order."""
    out: _Out = []
    state = _HANDLERS[type(event)](state, event, out)
    return _advance(state, event.now, out), tuple(out)


def next_tick(state: State) -> int | None:
    """Return the time at which the run next needs a Tick, or None if it needs none."""
    if state.phase is RunPhase.RUNNING:
        end = soonest(_deadline(state), state.stop_at)
        return end if state.idle is None else soonest(end, state.idle.check_at)
    if state.phase in (RunPhase.NEW, RunPhase.FINISHED):
        return None
    return soonest(_phase_ends(state), _search_time(state))


# Starting


def _on_begun(state: State, event: events.Begun, out: _Out) -> State:
    """Launch the stages, unless a time limit has run out already, in which case nothing starts."""
    if state.phase is not RunPhase.NEW:
        return state
    if _due(_deadline(state), event.now):
        return _time_out(state, _earliest_limit(state), event.now, out)
    if state.idle and state.idle.window <= 0:
        return _time_out(state, Deadline(Clock.IDLE, state.idle.window, event.now), event.now, out)
    out.append(Effect(Action.LAUNCH))
    return state._replace(phase=RunPhase.RUNNING)


def _on_spawned(state: State, event: events.Spawned, out: _Out) -> State:
    """Record that a stage has started, and give it any signals that the others have had by now."""
    index = event.stage
    stage = state.stages[index]
    is_expected = stage.phase in (StagePhase.PENDING, StagePhase.ABANDONED) and stage.pid is None
    if not is_expected or state.phase is RunPhase.NEW:
        return state
    if index == 0:
        state = _open_pipes(state)
    # The spawn took so long that we gave up on it, so the stage is killed with no grace.
    if stage.phase is StagePhase.ABANDONED:
        out.append(Effect(Action.KILL, index))
        state = _with_stage(state, index, stage._replace(pid=event.pid, killed=True))
        # The stage has had time to start a daemon, which no search so far has looked for.
        state = _search_after_giving_up(state, event.now)
        if state.phase is RunPhase.FINISHED:
            # ``_finish`` ran before this stage had a pid, and so did not release it.
            out.append(Effect(Action.RELEASE, index))
            state = _close_write_ends(state, out)
        return _flush_outputs(state, out)
    state = _with_stage(state, index, Stage(StagePhase.RUNNING, event.pid))
    if state.phase is RunPhase.RUNNING:
        # The main pipeline may have exited while substituted stages were still being spawned.
        return _end_of_work(state, event.now, out) if _work_is_over(state) else state
    # The run began to stop while this stage was being spawned.
    state = _terminate_stages(state, out)
    return _kill_stages(state, out) if state.phase is RunPhase.KILLING else state


def _open_pipes(state: State) -> State:
    policy = state.policy
    held = map(policy.holds_pipe, range(len(state.write_ends)))
    return state._replace(
        outputs=(PipePhase.OPEN,) * policy.outputs,
        write_ends=tuple(PipePhase.OPEN if each else PipePhase.UNOPENED for each in held),
    )


def _on_spawn_failed(state: State, event: events.SpawnFailed, out: _Out) -> State:
    """End a run whose launch has stopped short, and stop the stages that did start."""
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
    """Plan an immediate search, which will kill whatever it finds but not hold up the result."""
    tree = state.tree._replace(phase=TreePhase.ABANDONED, scope=CleanupScope.EVERYTHING)
    return state._replace(tree=tree._replace(search_at=now))


def _never_start(state: State) -> State:
    """Record that the stages which have not been spawned yet never will be."""
    skipped = Stage(StagePhase.NOT_STARTED)
    stages = tuple(skipped if s.phase is StagePhase.PENDING else s for s in state.stages)
    return state._replace(stages=stages)


# Ending by itself


def _on_exited(state: State, event: events.Exited, out: _Out) -> State:
    """Record a stage's exit, and decide what it means for the rest of the run."""
    index = event.stage
    stage = state.stages[index]
    if stage.phase not in _SIGNALLABLE:
        return state
    signalled, facts = (stage.terminated, stage.killed), (event.remote, event.reader_left)
    exited = Stage(StagePhase.EXITED, stage.pid, event.returncode, *signalled, *facts)
    state = _with_stage(state, index, exited)
    ended_well = _ended_well(state, index, event.returncode, event.reader_left)
    if state.phase is RunPhase.DRAINING and ended_well:
        # This is a substituted stage. Whoever still reads its output may see the end of it.
        return _close_stage_pipe(state, index, out)
    if state.phase is not RunPhase.RUNNING:
        # Either we asked for this exit, or this is a substituted stage that has outlived the main
        # pipeline. Neither counts as a failure.
        return state
    if exceeded := excess(state.policy.limits, event.use):
        # The limit was exceeded before the stage exited, so the limit is the first cause.
        return _exceed(state, exceeded, event.now, out)
    if event.remote is not None and (event.remote.lost or event.remote.refused):
        # The connection or the spawn failed. ``fail_fast=False`` is only about programs that fail,
        # so the other stages are stopped regardless.
        cause = Outcome.SPAWN_FAILED if event.remote.refused else Outcome.FAILED
        return _stop_everything(_record_failure(state, cause, index), event.now, out)
    if event.lingers:
        # Remember that there may be background jobs, for ``_start_draining`` to look for.
        state = state._replace(tree=state.tree._replace(scope=CleanupScope.GROUPS))
    return state if _awaits_pipes(state) else _judge_exit(state, index, ended_well, event.now, out)


def _judge_exit(state: State, index: int, ended_well: bool, now: int, out: _Out) -> State:
    """Act on a stage that has exited by itself: close its pipe, or stop the other stages."""
    overran = _is_overdue(state, now)
    ends_the_others = not ended_well and state.policy.fails_fast(index)
    if not ended_well:
        state = _record_failure(state, Outcome.FAILED, index)
    # Closing our write end tells the next stage that its input is complete. We do not say so if
    # that stage is about to be stopped, whether for this failure or for the deadline.
    if not ends_the_others and not overran:
        state = _close_stage_pipe(state, index, out)
    if _work_is_over(state):
        return _end_of_work(state, now, out)
    if ends_the_others:
        return _stop_everything(state._replace(overran=overran), now, out)
    return state


def _awaits_pipes(state: State) -> bool:
    """Whether this is a call of ``cuprum.subprocess`` that still has an open pipe to wait for."""
    return state.policy.waits_for_pipes and PipePhase.OPEN in (*state.outputs, *state.write_ends)


def _after_pipe_ended(state: State, now: int, out: _Out) -> State:
    """Under ``waits_for_pipes``, act on the stage's exit once the last of its pipes has ended."""
    waited = state.phase is RunPhase.RUNNING and state.policy.waits_for_pipes
    if waited and _work_is_over(state) and not _awaits_pipes(state):
        ended_well = _ended_well(state, 0, state.stages[0].returncode, reader_left=False)
        return _judge_exit(state, 0, ended_well, now, out)
    return state


def _work_is_over(state: State) -> bool:
    """Whether the launch is over and every stage of the main pipeline has ended."""
    main = state.stages[: state.policy.last + 1]
    return not _launching(state) and not any(stage.phase in _UNFINISHED for stage in main)


def _end_of_work(state: State, now: int, out: _Out) -> State:
    """Start draining, now that the main pipeline has ended. If it ended too late, time out."""
    if _is_overdue(state, now):
        state = state._replace(overran=True)
        if state.cause is None:
            return _time_out(state, _earliest_limit(state), now, out)
    return _start_draining(state, now, out)


def _ended_well(state: State, index: int, returncode: int | None, reader_left: bool) -> bool:
    """Whether a stage's exit counts as a success.

    Death by SIGPIPE is a success if the stage's reader has left, as in ``yes | head``. If that
    reader is still there, then some other pipe broke, and the stage's output is incomplete.
    """
    if returncode in state.policy.ok_codes[index]:
        return True
    return index != state.policy.last and reader_left and returncode in BROKEN_PIPE_CODES


def _record_failure(state: State, cause: Outcome, index: int) -> State:
    """Blame this stage for the run's outcome, unless something else went wrong first."""
    return state if state.cause else state._replace(cause=cause, failed_stage=index)


def _start_draining(state: State, now: int, out: _Out) -> State:
    """Enter DRAINING, and decide which strays the run has to look for."""
    # A stage that is still running is a substituted one, whose reader has exited.
    scope, has_unread_stage = state.policy.leftovers, _any_unfinished(state)
    lingers = state.tree.scope is CleanupScope.GROUPS
    if has_unread_stage:
        out.append(Effect(Action.CLOSE_READ_ENDS))
    is_failed_attempt = state.cause is not None and state.policy.has_attempts_left
    if is_failed_attempt:
        # Nothing of a failed attempt may run beside the next one, whatever ``leftovers`` says.
        scope = CleanupScope.EVERYTHING
    elif scope in (CleanupScope.HOLDERS, CleanupScope.GROUPS):
        # There can be jobs only if a stage is still running, or has left members in its process
        # group. So a run that ends cleanly is spared the cost of a search.
        scope = CleanupScope.GROUPS if has_unread_stage or lingers else CleanupScope.NOTHING
    tree = _search_soon(Tree(scope=scope, may_hold_pipes=lingers), now)
    # Search at once, since there is usually nothing to find and the next attempt is waiting.
    if is_failed_attempt:
        tree = tree._replace(search_at=now)
    return state._replace(
        phase=RunPhase.DRAINING,
        phase_ends=_after(now, state.policy.drain),
        tree=_NO_TREE if scope is CleanupScope.NOTHING else tree,
        exited_at=None if has_unread_stage else now,
        # The stages have ended by themselves, so a stop that ``WindDown`` planned is void.
        stop_reason=None,
    )


def _end_drain(state: State, now: int, out: _Out) -> State:
    """Stop waiting for things to end by themselves: give up the pipes, and stop what still runs."""
    return _enter(_terminate_stages(_flush_outputs(state, out), out), RunPhase.STOPPING, now)


# Being ended early


def _on_cancelled(state: State, event: events.Cancelled, out: _Out) -> State:
    """Stop the run at the first cancellation, and kill it at the second."""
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
    """Plan to stop the run after ``grace``, unless it has ended by itself by then."""
    if state.phase is RunPhase.NEW:
        return _on_stopped(state, events.Stopped(*event), out)
    if state.phase is RunPhase.RUNNING and state.stop_at is None:
        stop_at = _after(event.now, state.policy.grace)
        return state._replace(stop_at=stop_at, stop_reason=event.reason)
    return state


def _end_on_request(state: State, cause: Outcome, now: int, out: _Out) -> State:
    """End the run because the caller has asked for that.

    If the run is draining, its work is already done. The request then only cuts the wait short, and
    does not become the run's outcome.
    """
    if state.phase is RunPhase.DRAINING:
        return _end_drain(state, now, out)
    if state.phase in (RunPhase.NEW, RunPhase.RUNNING):
        return _end_early(state, cause, now, out)
    return state


def _on_aborted(state: State, event: events.Aborted, out: _Out) -> State:
    """End the run for an error. Unlike a stop, this is the outcome even if the run is draining."""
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
    """Kill the run if a sample shows that it has exceeded a resource limit."""
    if state.phase not in (RunPhase.RUNNING, RunPhase.DRAINING, RunPhase.STOPPING):
        return state
    exceeded = excess(state.policy.limits, event.use)
    return state if exceeded is None else _exceed(state, exceeded, event.now, out)


def _exceed(state: State, exceeded: Excess, now: int, out: _Out) -> State:
    """End a run that has exceeded a resource limit.

    The tree is killed at once, since during a grace it could go on using more than it is allowed.
    """
    if state.cause is None:
        state = state._replace(exceeded=exceeded)
    return _start_killing(_end_early(state, Outcome.RESOURCE_LIMIT, now, out), now, out)


def _end_early(state: State, cause: Outcome, now: int, out: _Out) -> State:
    """Stop the whole tree, and make ``cause`` the outcome unless there is an earlier cause."""
    return _stop_everything(state._replace(cause=state.cause or cause), now, out)


def _stop_everything(state: State, now: int, out: _Out) -> State:
    """Terminate the stages, and start looking for every stray, whatever ``leftovers`` says."""
    if state.phase in (RunPhase.STOPPING, RunPhase.KILLING):
        return state
    if state.phase is RunPhase.NEW:
        state = _never_start(state)
    elif _launching(state):
        out.append(Effect(Action.WITHDRAW))
    # Earlier searches had a narrower scope, so their findings are dropped. A search that is still
    # under way has to be remembered, so that we do not start a second one beside it.
    tree = Tree(scope=CleanupScope.EVERYTHING, searching=state.tree.searching)
    return _enter(_terminate_stages(state._replace(tree=tree), out), RunPhase.STOPPING, now)


def _enter(state: State, phase: RunPhase, now: int) -> State:
    """Enter STOPPING or KILLING: set the phase's timer, and plan a search."""
    length = state.policy.grace if phase is RunPhase.STOPPING else state.policy.drain
    tree = _search_soon(state.tree, now)
    return state._replace(phase=phase, phase_ends=_after(now, length), tree=tree)


def termination_targets(phases: Sequence[StagePhase], failed_stage: int | None) -> frozenset[int]:
    """Return the indexes of the stages to terminate.

    These are the running stages, and never the one that failed, one that has ended, or one that has
    been terminated already.
    """
    running = [index for index, phase in enumerate(phases) if phase is StagePhase.RUNNING]
    return frozenset(index for index in running if index != failed_stage)


def _terminate_stages(state: State, out: _Out) -> State:
    phases = [stage.phase for stage in state.stages]
    for index in sorted(termination_targets(phases, state.failed_stage)):
        out.append(Effect(Action.TERMINATE, index))
        terminating = state.stages[index]._replace(phase=StagePhase.TERMINATING, terminated=True)
        state = _with_stage(state, index, terminating)
    return state


def _start_killing(state: State, now: int, out: _Out) -> State:
    """Enter KILLING: kill the stages and the strays that we know of, and plan a search for more."""
    return _enter(_kill_strays(_kill_stages(state, out), out), RunPhase.KILLING, now)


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
    """Act on whichever timer is due, if any. ``_advance`` starts the searches that are due."""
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
            if state.tree.searching and now < event.overloaded_until:
                # It is we who are slow, and not the processes, so the search gets more time.
                return state._replace(phase_ends=event.overloaded_until)
            # The strays that remain in this list are reported to the user as survivors.
            strays = tuple(pid for pid in state.tree.strays if pid not in event.gone)
            return _give_up(state._replace(tree=state.tree._replace(strays=strays)), now, out)
    return state


def _on_sampled(state: State, event: events.Sampled, out: _Out) -> State:
    """Time the run out if it has been idle for too long, and otherwise plan the next check."""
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
    """Return when the timeout or the budget runs out, whichever is first."""
    limit = _earliest_limit(state)
    return limit.expires_at if limit else None


def _is_overdue(state: State, now: int) -> bool:
    deadline = _deadline(state)
    return deadline is not None and now > deadline


def _phase_ends(state: State) -> int | None:
    """Return when the present phase runs out. The deadline can shorten only DRAINING."""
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
        is_last = tree.phase is TreePhase.ABANDONED
        return state._replace(tree=tree._replace(search_at=None) if is_last else tree)

    tree = tree._replace(unidentified=event.unidentified)
    stage_pids = [stage.pid for stage in state.stages]
    strays = [process for process in event.found if process.pid not in stage_pids]
    # The run no longer waits for its strays and gets no more ticks. So we kill whatever is new and
    # search again at once, until a search finds nothing new.
    if tree.phase is TreePhase.ABANDONED:
        new_pids = [stray.pid for stray in strays if stray.pid not in tree.killed]
        out.extend(Effect(Action.KILL_STRAY, pid) for pid in new_pids)
        # A late spawn, for one, may have asked for a search while this one was under way.
        again = event.now if new_pids or state.tree.search_at is not None else None
        killed = tree.killed.union(new_pids)
        return state._replace(tree=tree._replace(killed=killed, search_at=again))

    found_a_stage = len(strays) < len(event.found)
    # Unless something went wrong and the whole tree has to go, it matters which jobs hold the
    # output: stopping one of those is reported, and the others may be allowed to run on.
    if state.cause is None or tree.scope is not CleanupScope.EVERYTHING:
        tree = _note_holders(state, tree, strays)
        if _lets_jobs_run_on(state._replace(tree=tree)):
            strays = [stray for stray in strays if _is_still_awaited(state, stray)]
    if not strays and not found_a_stage and not _any_unfinished(state):
        return state._replace(tree=tree._replace(phase=TreePhase.GONE, strays=(), search_at=None))

    if state.phase is RunPhase.STOPPING and tree.phase is TreePhase.UNTOUCHED:
        # Strays are terminated only once. A process that starts later may be part of the clean-up
        # that our signal asked for, so it is left alone until the kill.
        targets = tuple(stray.pid for stray in strays if _needs_own_signal(state, stray))
        out.extend(Effect(Action.TERMINATE_STRAY, pid) for pid in targets)
        tree = tree._replace(phase=TreePhase.TERMINATING, terminated=targets)
    if state.phase is RunPhase.STOPPING and _any_unfinished(state):
        # Another search could change nothing until the last stage exits or the grace ends.
        tree = tree._replace(search_at=None)
    state = state._replace(tree=tree._replace(strays=tuple(stray.pid for stray in strays)))
    return _kill_strays(state, out) if state.phase is RunPhase.KILLING else state


def _note_holders(state: State, tree: Tree, strays: Sequence[events.FoundProcess]) -> Tree:
    """Record what a search has shown about background jobs that hold the run's output open.

    While the run is draining, we note whether any job may hold it. In a later phase, a job that
    still holds the output is one that we are stopping.
    """
    jobs = [stray for stray in strays if not _belongs_to_unread_stage(state, stray)]
    if state.phase is RunPhase.DRAINING:
        return tree._replace(may_hold_pipes=any(job.holds_output is not False for job in jobs))
    return tree._replace(stopped_a_holder=True) if any(job.holds_output for job in jobs) else tree


def _belongs_to_unread_stage(state: State, stray: events.FoundProcess) -> bool:
    """Whether a stray is part of a substituted stage that has outlived the main pipeline.

    Nobody wants that stage's output any more, so stopping the stray loses nothing.
    """
    if stray.stage is None or stray.stage <= state.policy.last:
        return False
    return state.stages[stray.stage].phase in _UNFINISHED or state.stages[stray.stage].terminated


def _lets_jobs_run_on(state: State) -> bool:
    """Whether background jobs may outlive the run, given ``leftovers`` and how the run has gone."""
    if state.policy.leftovers is CleanupScope.HOLDERS:
        return state.tree.scope is not CleanupScope.EVERYTHING and not state.cut_off_a_job
    return state.policy.leftovers is state.tree.scope is CleanupScope.NOTHING


def _is_still_awaited(state: State, stray: events.FoundProcess) -> bool:
    """Whether the run has to wait for this stray, although jobs are allowed to run on.

    The run need not wait for a job that has let go of the output. But while an output pipe is open
    we wait for every job, since any of them may be just about to hand the pipe to a child.
    """
    has_open_pipe = PipePhase.OPEN in state.outputs
    return has_open_pipe or bool(stray.holds_output) or _belongs_to_unread_stage(state, stray)


def _needs_own_signal(state: State, stray: events.FoundProcess) -> bool:
    """Whether a stray has to be sent the stop signal separately.

    No process may be terminated twice, so the answer is no if the signal to its stage's process
    group has reached it already.
    """
    # With ``stages_only``, a stage that was told to stop is trusted to stop its own workers.
    if state.policy.stages_only:
        return not any(stage.terminated for stage in state.stages)
    return stray.stage is None or not state.stages[stray.stage].terminated


def _kill_strays(state: State, out: _Out) -> State:
    tree = state.tree
    out.extend(Effect(Action.KILL_STRAY, pid) for pid in tree.strays if pid not in tree.killed)
    return state._replace(tree=tree._replace(killed=tree.killed.union(tree.strays)))


def _search_soon(tree: Tree, now: int) -> Tree:
    """Plan a search after a short pause, in which most of the processes usually exit."""
    if tree.phase in _TREE_SETTLED:
        return tree
    return tree._replace(search_at=now + FIRST_SEARCH_GAP, search_gap=FIRST_SEARCH_GAP)


def _search_time(state: State) -> int | None:
    """Return when the next search is due, or None if none is wanted or can be made yet."""
    tree = state.tree
    # A search that overlaps a spawn could miss all that the new stage starts.
    if tree.search_at is None or tree.searching or _launching(state):
        return None
    # After a lost spawn, the search waits until that process shows its mark. A run that has given
    # up gets no more ticks, so it cannot wait for that.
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
    """Ask for one last read of each open output pipe, after which that pipe will be closed."""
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
    """Close our write end of the pipe that ``stage`` writes, so that its reader sees end of file.

    The last stage of the main pipeline has no such pipe.
    """
    return state if stage == state.policy.last else _close_write_end(state, stage + 1, out)


def _close_write_ends(state: State, out: _Out) -> State:
    while PipePhase.OPEN in state.write_ends:
        state = _close_write_end(state, state.write_ends.index(PipePhase.OPEN), out)
    return state


# Steps that follow from the state, whatever the event was


def _advance(state: State, now: int, out: _Out) -> State:
    """Start a search if one is due, and finish the run if nothing is left to wait for."""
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
        # Every process has gone, and only a pipe is still open. There is nothing to kill, but the
        # wait for a pipe should last ``drain`` rather than ``grace``, and KILLING has that timer.
        return _start_killing(state, now, out)
    return state


def _last_stage_ended(state: State, now: int) -> State:
    """Record the time at which the last stage ended, and look for strays at once."""
    tree = state.tree
    if state.stages[0].pid is None and not state.lost_a_spawn:
        # No process was ever started, so there is nothing to search for.
        tree = _NO_TREE
    elif tree.phase not in _TREE_SETTLED:
        tree = _search_soon(tree, now)._replace(search_at=now)
    return _with_payload(state._replace(exited_at=now, tree=tree), now)


def _with_payload(state: State, now: int) -> State:
    """Record the details of a timeout, unless they are recorded already.

    This is first called when the last stage ends, so the clean-up that follows does not change the
    time of exit that the error reports.
    """
    if state.cause is not Outcome.TIMED_OUT:
        return state
    return state._replace(payload=resolve_timeout_payload(state.payload, state.fired, now))


def _finish(state: State, out: _Out) -> State:
    """Let go of the stages and of the remaining pipes, and enter FINISHED."""
    keep = _lets_jobs_run_on(state)
    for index, stage in enumerate(state.stages):
        if stage.pid is not None:
            if keep:
                out.append(Effect(Action.DISOWN, index))
            out.append(Effect(Action.RELEASE, index))
    # Our write ends are closed last, when no reader is left to take half its input for the whole.
    state = _close_write_ends(state, out)
    out.append(Effect(Action.FINISH))
    return state._replace(phase=RunPhase.FINISHED)


# Helpers


def _any_unfinished(state: State) -> bool:
    return any(stage.phase in _UNFINISHED for stage in state.stages)


def _launching(state: State) -> bool:
    """Whether the launch is still under way. Stages start in order, so the last one tells."""
    return state.stages[-1].phase is StagePhase.PENDING


def _with_stage(state: State, index: int, stage: Stage) -> State:
    return state._replace(stages=_put(state.stages, index, stage))


def _put(items: tuple[_T, ...], index: int, item: _T) -> tuple[_T, ...]:
    """Return a copy of ``items`` with one item replaced."""
    return (*items[:index], item, *items[index + 1 :])


def _due(when: int | None, now: int) -> bool:
    return when is not None and now >= when


def _after(now: int, duration: int | None) -> int | None:
    return None if duration is None else now + duration


# ``SpawnFailed`` is handled by ``_on_spawn_failed``, and so on. If any kind of event lacks its
# handler, importing this module fails.
_HANDLERS: dict[type, Callable[[State, Any, _Out], State]] = {
    kind: globals()["_on" + "".join(f"_{c.lower()}" if c.isupper() else c for c in kind.__name__)]
    for kind in get_args(events.Event)
}
