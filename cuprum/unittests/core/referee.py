"""The promises, checked one step at a time from what went into the reducer and what came out.

The referee keeps its own books, so a reducer that misrecords its state cannot fool it.
"""

from typing import NamedTuple

from cuprum._core import events
from cuprum._core.effects import Action
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import Outcome, PipePhase, Reach, RunPhase, StagePhase, TreePhase

FINAL = {StagePhase.EXITED, StagePhase.ABANDONED, StagePhase.NOT_STARTED}
ONCE = {
    Action.LAUNCH, Action.WITHDRAW, Action.TERMINATE, Action.KILL, Action.TERMINATE_STRAY,
    Action.KILL_STRAY, Action.FLUSH_OUTPUT, Action.CLOSE_OUTPUT, Action.CLOSE_WRITE_END,
    Action.DISOWN, Action.RELEASE, Action.FINISH,
}  # fmt: skip
LAUNCH, FINISH = (Action.LAUNCH, 0), (Action.FINISH, 0)


def pid_of(stage):
    return 100 + stage


class Books(NamedTuple):
    done: frozenset = frozenset()
    """The effects that may happen once only, and have."""
    spawned: int = 0
    launch_failed: bool = False
    reaped: frozenset = frozenset()
    ended_well: frozenset = frozenset()
    cause: Outcome | None = None
    blamed: int | None = None
    ending: bool = False
    """Something has called for the run to be ended early."""
    searching: bool = False

    def launching(self, state):
        return LAUNCH in self.done and not self.launch_failed and self.spawned < len(state.stages)


def refereed_step(books, before, event):
    after, effects = step(before, event)
    books = _record(books, before, event)
    _check_progress(before, after)
    for effect in effects:
        books = _check_effect(books, before, after, event, effect)
    _check_state(books, after)
    return books, after, effects


def deadline_of(state):
    return min((each.expires_at for each in (state.timeout, state.budget) if each), default=None)


def _record(books, state, event):
    """Who wins: the first cause is the outcome, and exits that we caused are no cause."""
    count, deadline = len(state.stages), deadline_of(state)
    at_work = not books.ending and len(books.reaped) < count
    begun = LAUNCH in books.done

    def end(cause, blamed=None, ending=True):
        if FINISH in books.done:
            return books
        first = books if books.cause else books._replace(cause=cause, blamed=blamed)
        return first._replace(ending=books.ending or ending)

    match event:
        case events.Spawned(stage=stage) if books.launching(state) and stage == books.spawned:
            books = books._replace(spawned=stage + 1)
        case events.SpawnFailed(stage=stage) if books.launching(state):
            books = books._replace(launch_failed=True)
            return end(Outcome.SPAWN_FAILED, stage)
        case events.Exited(now, stage, code) if stage < books.spawned and stage not in books.reaped:
            books = books._replace(reaped=books.reaped | {stage})
            others_run = len(books.reaped) < count
            overdue = deadline is not None and now > deadline
            if not at_work:
                return books
            if code != 0 and not (code in (-13, 141) and stage < count - 1):
                return end(Outcome.FAILED, stage, others_run and state.policy.fail_fast)
            if not overdue:
                return books._replace(ended_well=books.ended_well | {stage})
            if not others_run and books.cause is None:
                return end(Outcome.TIMED_OUT)
        case events.Begun(now) | events.Tick(now) if at_work:
            applies = begun == isinstance(event, events.Tick)
            if applies and deadline is not None and now >= deadline:
                return end(Outcome.TIMED_OUT)
        case events.Sampled(now, active_at) if at_work and begun and state.idle:
            if now - max(active_at, state.idle.progress_at) >= state.idle.window:
                return end(Outcome.TIMED_OUT)
        case events.Cancelled() if at_work:
            return end(Outcome.CANCELLED)
        case events.Stopped() if at_work:
            return end(Outcome.STOPPED)
        case events.Aborted(cause=cause):
            return end(cause)
        case events.Searched():
            return books._replace(searching=False)
    return books


def _check_progress(before, after):
    assert after.phase.value >= before.phase.value
    for old, new in zip(before.stages, after.stages, strict=True):
        assert new.phase.value >= old.phase.value
        assert old.phase not in FINAL or new.phase is old.phase
    for old, new in zip(
        before.outputs + before.write_ends, after.outputs + after.write_ends, strict=True
    ):
        assert new.value >= old.value
    assert before.payload in (None, after.payload)
    assert before.exited_at in (None, after.exited_at)


def _check_effect(books, before, after, event, effect):
    action, target = effect
    if action in ONCE:
        assert effect not in books.done, f"{effect} twice"
        books = books._replace(done=books.done | {effect})
    if action in (Action.TERMINATE, Action.KILL):
        assert books.ending and target < books.spawned and target not in books.reaped
        assert target != books.blamed
    if action is Action.KILL and before.stages[target].phase is not StagePhase.ABANDONED:
        assert (Action.TERMINATE, target) in books.done
    if action in (Action.TERMINATE_STRAY, Action.KILL_STRAY):
        assert target not in map(pid_of, range(books.spawned))
        assert after.phase.value >= RunPhase.STOPPING.value
    if action is Action.TERMINATE_STRAY:
        (stage,) = [process.stage for process in event.found if process.pid == target]
        assert (Action.TERMINATE, stage) not in books.done, "its group has had the signal"
    if action is Action.SEARCH:
        assert books.spawned and not books.searching
        books = books._replace(searching=True)
    if action in (Action.FLUSH_OUTPUT, Action.CLOSE_OUTPUT, Action.CLOSE_WRITE_END):
        assert books.spawned
    if action is Action.CLOSE_WRITE_END and after.phase is not RunPhase.FINISHED:
        input_ended = target == 0 and isinstance(event, events.InputEnded)
        assert input_ended or target - 1 in books.ended_well, "a clean end after half the input"
    if action in (Action.DISOWN, Action.RELEASE):
        assert target < books.spawned and after.phase is RunPhase.FINISHED
    if action is Action.DISOWN:
        assert (
            after.policy.leftovers is Reach.NOTHING and (Action.RELEASE, target) not in books.done
        )
        assert not any(stage.terminated for stage in after.stages)
    return books


def _check_state(books, state):
    assert (state.cause, state.failed_stage) == (books.cause, books.blamed)
    assert (FINISH in books.done) == (state.phase is RunPhase.FINISHED)
    for index, stage in enumerate(state.stages):
        assert stage.pid == (pid_of(index) if index < books.spawned else None)
        assert stage.terminated == ((Action.TERMINATE, index) in books.done)
        assert stage.killed == ((Action.KILL, index) in books.done)
        if index < books.spawned and index not in books.reaped:
            assert (stage.terminated or stage.killed) == books.ending
            assert stage.killed == (state.phase in (RunPhase.KILLING, RunPhase.FINISHED))
        if index in books.ended_well and index + 1 < len(state.stages) and state.policy.fail_fast:
            assert (Action.CLOSE_WRITE_END, index + 1) in books.done
    if books.ending and books.launching(state):
        assert (Action.WITHDRAW, 0) in books.done
    if any(stage.terminated for stage in state.stages):
        assert state.tree.reach is Reach.EVERYTHING
    if state.phase is RunPhase.FINISHED:
        _check_finished(books, state)


def _check_finished(books, state):
    policy = state.policy
    assert all(stage.phase in FINAL for stage in state.stages)
    assert state.tree.phase in (TreePhase.GONE, TreePhase.ABANDONED)
    assert all((Action.KILL_STRAY, pid) in books.done for pid in state.tree.strays)
    assert next_tick(state) is None and state.exited_at is not None
    assert (state.payload is not None) == (state.cause is Outcome.TIMED_OUT)
    assert all((Action.RELEASE, index) in books.done for index in range(books.spawned))
    if books.spawned:
        held = [policy.fed] + [policy.fail_fast] * (len(state.stages) - 1)
        assert [(Action.CLOSE_WRITE_END, n) in books.done for n in range(len(held))] == held
        for index in range(policy.outputs):
            closed = (Action.CLOSE_OUTPUT, index) in books.done
            assert closed or state.outputs[index] is PipePhase.CLOSING
