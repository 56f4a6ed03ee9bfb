"""The promises, checked one step at a time from what went into the reducer and what came out.

The referee keeps its own books, so a reducer that misrecords its state cannot fool it. The
exhaustive search blanks a fact in the books and in the state alike, once it has been checked.
"""

from collections import Counter
from typing import NamedTuple

from cuprum._core import events
from cuprum._core import meter as metering
from cuprum._core.cuts import Taker, unasked_cut
from cuprum._core.deadlines import Clock
from cuprum._core.events import Action
from cuprum._core.limits import LONGEST_SNAPSHOT_WAIT
from cuprum._core.meter import MeterAction
from cuprum._core.reducer import next_tick, step
from cuprum._core.state import (
    CleanupScope,
    Outcome,
    PipePhase,
    RemoteTree,
    RunPhase,
    StagePhase,
    StopReason,
    TreePhase,
)
from cuprum._core.verdict import Commit, commits_files, may_retry, raises, verdict
from cuprum.unittests.core.blanks import BLANK, filled, same_but_for_blanks

FINAL = {StagePhase.EXITED, StagePhase.ABANDONED, StagePhase.NOT_STARTED}
ONCE = {
    Action.LAUNCH, Action.WITHDRAW, Action.TERMINATE, Action.KILL, Action.TERMINATE_STRAY,
    Action.KILL_STRAY, Action.FLUSH_OUTPUT, Action.CLOSE_OUTPUT, Action.CLOSE_WRITE_END,
    Action.CLOSE_READ_ENDS, Action.DISOWN, Action.RELEASE, Action.FINISH,
}  # fmt: skip
LAUNCH, FINISH = (Action.LAUNCH, 0), (Action.FINISH, 0)

LATE_REQUESTS = ([], [events.Cancelled(0)], [events.Aborted(0, Outcome.FAILED)])
OUTCOMES_OF_A_COMMIT = {
    Commit.NOT_TRIED: (Outcome.SUCCEEDED, Outcome.SUCCEEDED, Outcome.FAILED),
    Commit.UNFINISHED: (Outcome.CANCELLED, Outcome.CANCELLED, Outcome.FAILED),
    Commit.DONE: (Outcome.SUCCEEDED, Outcome.SUCCEEDED, Outcome.SUCCEEDED),
}
"""For a run that had succeeded, with each of ``LATE_REQUESTS``."""


def pid_of(stage):
    return 100 + stage


class Books(NamedTuple):
    done: frozenset = frozenset()
    """The effects that may happen once only, and have."""
    spawned: int = 0
    launch_failed: bool = False
    lost_a_spawn: bool = False
    pipe_cut: bool = False
    """The output was closed before its end, here or on a remote machine."""
    job_suspected: bool = False
    """A stage's group has outlived it, and no search has shown that its jobs are off the pipe."""
    job_stopped: bool = False
    """A job was seen to hold the output once the drain was over."""
    stop_reason: StopReason | None = None
    """The latest reason that the caller gave for a stop, while that could still take effect."""
    reaped: frozenset = frozenset()
    ended_well: frozenset = frozenset()
    """The stages whose reader may see the end: those that ended well, or were allowed to fail."""
    cause: Outcome | None = None
    blamed: int | None = None
    clock: Clock | None = None
    """The limit that ran out, if that is the cause."""
    passed: str | None = None
    """The limit on resources that was passed, if that is the cause."""
    held_exit: int | None = None
    """For a stage whose exit counts only once its pipes have ended: 1 if it failed, else 0."""
    ending: bool = False
    """Something has called for the run to be ended early."""
    searching: bool = False
    answered: bool = False
    """The latest search that counts did not fail, and reached as far as it had to."""
    unidentified: bool = False
    winds_down: bool = False
    remote_trees: frozenset = frozenset()
    """Each remote stage that has ended while we waited, with what it said of its tree."""

    def launching(self, state):
        return LAUNCH in self.done and not self.launch_failed and self.spawned < len(state.stages)

    def main_has_ended(self, state):
        all_reaped = self.reaped >= set(range(last_of(state) + 1)) and self.held_exit is None
        return all_reaped and not self.launching(state)

    def open_pipes(self, state):
        """The effects that would close them."""
        pipes = {(Action.CLOSE_OUTPUT, n) for n in range(state.policy.outputs)}
        return (pipes | {(Action.CLOSE_WRITE_END, 0)} if state.policy.fed else pipes) - self.done


def last_of(state):
    return len(state.stages) - state.policy.substituted - 1


def is_guarded(state, stage):
    """Whether its failure has to end the run, and its reader see no end unless it succeeds."""
    policy, later = state.policy, range(stage + 1, last_of(state) + 1)
    reaches_remote = not set(policy.remote).isdisjoint(later)
    return policy.fail_fast or stage > last_of(state) or stage in policy.functions or reaches_remote


def refereed_step(books, before, event):
    after, effects = step(before, event)
    return check_step(books, before, event, after, effects), after, effects


def check_step(books, before, event, after, effects):
    """The books after this step."""
    earlier, books = books, _record(_record_cuts(books, before, event), before, event)
    if before.phase is not after.phase is RunPhase.DRAINING:
        books = books._replace(stop_reason=None)  # It has ended by itself, so no stop is due.
    _check_facts(books, before, event, after)
    if not effects and books == earlier and same_but_for_blanks(before, after):
        return books  # The rest was checked by the step that led here.
    _check_progress(before, after)
    for effect in effects:
        books = _check_effect(books, before, after, event, effect)
    _check_state(books, after)
    if books.spawned > earlier.spawned and before.stages[event.stage].phase is StagePhase.ABANDONED:
        will_search = after.tree.search_at is not None or (Action.SEARCH, 0) in effects
        assert will_search and after.tree.scope is CleanupScope.EVERYTHING, "a late spawn's daemons"
    if books.lost_a_spawn and not earlier.lost_a_spawn:
        _check_lost_spawn(event, after, effects)
    if FINISH in effects:
        _check_verdicts(books, filled(after))
    return books


def deadline_of(state):
    return min((each.expires_at for each in (state.timeout, state.budget) if each), default=None)


def _binding_clock(state):
    own = state.timeout and state.timeout.expires_at == deadline_of(state)
    return Clock.TIMEOUT if own else Clock.BUDGET


def _passed(state, use):
    limits = state.policy.limits._asdict() if state.policy.limits else {}
    over = [name for name, most in limits.items() if most and getattr(use, name) > most]
    return over[0] if over else None


def _record(books, state, event):
    """Who wins: the first cause is the outcome, and exits that we caused are no cause."""
    at_work = not books.ending and not books.main_has_ended(state)
    deadline = deadline_of(state) if at_work else None
    begun = LAUNCH in books.done

    def end(cause, ending=True, **details):
        if FINISH in books.done:
            return books
        first = books if books.cause else books._replace(cause=cause, **details)
        return first._replace(ending=books.ending or ending)

    match event:
        case events.Spawned(now, stage) if books.launching(state) and stage == books.spawned:
            books = books._replace(spawned=stage + 1)
            overdue = deadline is not None and now > deadline
            if overdue and books.main_has_ended(state) and books.cause is None:
                return end(Outcome.TIMED_OUT, clock=_binding_clock(state))
        case events.SpawnFailed(stage=stage) if books.launching(state):
            books = books._replace(launch_failed=True, lost_a_spawn=event.may_have_started)
            return end(Outcome.SPAWN_FAILED, blamed=stage)
        case events.Exited(now, stage, code) if stage < books.spawned and stage not in books.reaped:
            books = books._replace(reaped=books.reaped | {stage})
            if event.remote and state.stages[stage].phase is not StagePhase.ABANDONED:
                books = books._replace(
                    remote_trees=books.remote_trees | {(stage, event.remote.tree)}
                )
            others_run = not books.main_has_ended(state)
            overdue = deadline is not None and now > deadline
            well = code == 0 or (
                code in (-13, 141) and event.reader_left and stage != last_of(state)
            )
            if not at_work:
                unread = well and state.phase is RunPhase.DRAINING
                return books._replace(ended_well=books.ended_well | {stage}) if unread else books
            if passed := _passed(state, event.use):
                return end(Outcome.RESOURCE_LIMIT, passed=passed)
            if event.remote and code is None:
                cause = Outcome.SPAWN_FAILED if event.remote.refused else Outcome.FAILED
                return end(cause, blamed=stage)
            if state.policy.waits_for_pipes and books.open_pipes(state):
                return books._replace(held_exit=0 if well else 1)
            if not well:
                if not overdue and not is_guarded(state, stage):
                    books = books._replace(ended_well=books.ended_well | {stage})
                return end(Outcome.FAILED, others_run and is_guarded(state, stage), blamed=stage)
            if not overdue:
                return books._replace(ended_well=books.ended_well | {stage})
            if not others_run and books.cause is None:
                return end(Outcome.TIMED_OUT, clock=_binding_clock(state))
        case events.OutputEnded() | events.InputEnded() if at_work and books.held_exit is not None:
            is_input = isinstance(event, events.InputEnded)
            closed = (
                (Action.CLOSE_WRITE_END, 0) if is_input else (Action.CLOSE_OUTPUT, event.output)
            )
            if books.open_pipes(state) == {closed}:
                failed, books = books.held_exit, books._replace(held_exit=None)
                if failed:
                    return end(Outcome.FAILED, False, blamed=0)
                if deadline is not None and event.now > deadline:
                    return end(Outcome.TIMED_OUT, clock=_binding_clock(state))
        case events.Begun(now) | events.Tick(now) if at_work:
            applies = begun == isinstance(event, events.Tick)
            if applies and deadline is not None and now >= deadline:
                return end(Outcome.TIMED_OUT, clock=_binding_clock(state))
            if applies and books.winds_down and now >= state.stop_at:
                return end(Outcome.STOPPED)
        case events.WindDown() if at_work:
            if not begun:
                return end(Outcome.STOPPED)
            return books._replace(winds_down=state.policy.grace is not None)
        case events.Sampled(now, active_at) if at_work and begun and state.idle:
            if now - max(active_at, state.idle.progress_at) >= state.idle.window:
                return end(Outcome.TIMED_OUT, clock=Clock.IDLE)
        case events.Cancelled() if at_work:
            return end(Outcome.CANCELLED)
        case events.Stopped() if at_work:
            return end(Outcome.STOPPED)
        case events.Aborted(cause=cause):
            if state.phase is RunPhase.DRAINING:
                books = _searching_afresh(books)
            return end(cause)
        case events.Measured(use=use) if begun and state.phase is not RunPhase.KILLING:
            if passed := _passed(state, use):
                if state.phase is RunPhase.DRAINING:
                    books = _searching_afresh(books)
                return end(Outcome.RESOURCE_LIMIT, passed=passed)
        case events.Searched(scope=scope, found=found) if books.searching:
            books = books._replace(searching=False)
            if found is not None and scope is state.tree.scope:
                books = books._replace(unidentified=event.unidentified)
            if state.tree.phase is not TreePhase.ABANDONED:
                return books._replace(answered=found is not None and scope is state.tree.scope)
    return books


def _record_cuts(books, state, event):
    """What was cut, and what was asked. It matters only while no failure has come first."""
    if books.cause not in (None, Outcome.STOPPED) or FINISH in books.done:
        return books._replace(pipe_cut=False, job_suspected=False, job_stopped=False)
    is_going = state.phase in (RunPhase.NEW, RunPhase.RUNNING)
    match event:
        case events.Stopped(reason=reason) if is_going or state.phase is RunPhase.DRAINING:
            return books._replace(stop_reason=reason)
        case events.WindDown(reason=reason) if is_going and not books.winds_down:
            return books._replace(stop_reason=reason)
        case events.OutputEnded(output=output, complete=False) if books.spawned:
            if (Action.CLOSE_OUTPUT, output) not in books.done:
                return books._replace(pipe_cut=True)
        case events.Exited(stage=stage, remote=remote) if stage in _alive(books, state):
            if remote is not None:
                stopped = books.job_stopped or remote.stopped_a_job
                return books._replace(
                    pipe_cut=books.pipe_cut or 0 in remote.cut, job_stopped=stopped
                )
            if event.lingers and state.phase is RunPhase.RUNNING:
                return books._replace(job_suspected=True)
        case events.Searched(scope=scope, found=found) if books.searching and found is not None:
            if books.cause or scope is not state.tree.scope:
                return books
            leaders, unread = [*map(pid_of, range(books.spawned))], _unread_stages(books, state)
            jobs = [p for p in found if p.pid not in leaders and p.stage not in unread]
            holds = {job.holds_output for job in jobs}
            if state.phase is RunPhase.DRAINING:
                return books._replace(job_suspected=bool(holds - {False}))
            if True in holds and state.tree.phase is not TreePhase.ABANDONED:
                return books._replace(job_stopped=True)
    return books


def _alive(books, state):
    waited_for = [n for n in range(books.spawned) if state.stages[n].phase not in FINAL]
    return set(waited_for) - books.reaped


def _unread_stages(books, state):
    """The substituted commands that had not ended by themselves when their reader did."""
    later = range(last_of(state) + 1, len(state.stages))
    return [n for n in later if n not in books.reaped or (Action.TERMINATE, n) in books.done]


def _cuts(books, state):
    """What we cut short of a run that had no failure of its own."""
    looked = state.tree.scope is not CleanupScope.NOTHING
    is_local_cut = PipePhase.CUT in state.outputs
    job = books.job_stopped or (books.job_suspected and looked and is_local_cut)
    made = {"process": books.cause is Outcome.STOPPED, "job": job, "pipe": books.pipe_cut}
    return {name for name, was_made in made.items() if was_made}


def _check_cuts(books, state):
    """Whatever we cut short, and the caller did not ask for, is an error for whoever takes it.

    Returns whether the run itself has to raise.
    """
    cuts, reason = _cuts(books, state), books.stop_reason
    by_option = {"job", "pipe"} if state.policy.chose_leftovers else set()
    by_call = cuts if reason is StopReason.STOP_CALLED else by_option
    by_leaving = cuts if reason in (StopReason.END_OF_BLOCK, StopReason.EXCEPTION) else by_call
    unasked = {
        Taker.CALLER: cuts - by_leaving - {"pipe"},  # No process was stopped for a pipe alone.
        Taker.ITERATOR: cuts - by_leaving,
        Taker.LATE_ITERATOR: cuts - by_call,
        Taker.FILE: cuts,
    }
    for taker, left in unasked.items():
        outputs = () if taker is Taker.CALLER else (0,)
        assert (unasked_cut(state, taker, outputs) is not None) == bool(left), f"a cut for {taker}"
    discarded = "process" in cuts and reason in (StopReason.STOP_CALLED, StopReason.EXCEPTION)
    spoils_a_file = state.policy.atomic_outputs and cuts and not discarded
    return bool(unasked[Taker.CALLER] or spoils_a_file)


def _searching_afresh(books):
    """A run that is ended while it drains starts its search over, for everything."""
    return books._replace(answered=False, unidentified=False)


def _check_facts(books, before, event, after):
    """Checked on every step, even one that seems to do nothing: it may have written to a blank."""
    kind = type(event)
    assert (after.cause, after.failed_stage) == (books.cause, books.blamed)
    fired = after.fired
    assert books.clock is (fired if fired in (None, BLANK) else fired.clock)
    exceeded = after.exceeded
    assert books.passed is (exceeded if exceeded in (None, BLANK) else exceeded.limit), "exceeded"
    if kind is events.Measured and LAUNCH in books.done and _passed(before, event.use):
        assert after.phase in (RunPhase.KILLING, RunPhase.FINISHED), "grace past a limit"
    assert before.payload in (None, after.payload)
    assert after.tree.searched is books.answered, "searched is misrecorded"
    assert after.timeout is before.timeout
    budget = event.limit if kind is events.BudgetMoved else before.budget
    assert after.budget is budget, "budget is misrecorded"
    leaves = kind is events.WaiterLeft or (kind is events.Cancelled and before.cancelled is False)
    leaves = leaves and before.phase is not RunPhase.FINISHED
    assert after.waiter_left is (leaves or before.waiter_left), "waiter_left is misrecorded"


def _check_lost_spawn(event, after, effects):
    will_search = after.tree.search_at is not None or (Action.SEARCH, 0) in effects
    assert will_search and after.tree.scope is CleanupScope.EVERYTHING, "a lost spawn is forgotten"
    if after.tree.phase is not TreePhase.ABANDONED:
        assert after.execs_by is not None and after.execs_by > event.now, "no time for its exec"


def _check_verdicts(books, state):
    """The outcome, for each way in which the commit of atomic files can go.

    A request can reach the caller's side after the run has finished, so each is tried with one too.
    """
    has_failed = books.cause not in (None, Outcome.STOPPED)
    must_raise = not has_failed and _check_cuts(books, state)
    expected = books.cause or (Outcome.FAILED if must_raise else Outcome.SUCCEEDED)
    judged = verdict(state)
    if not has_failed:
        assert raises(judged.outcome, state, check=False) == must_raise, "a cut is excused"
    if may_retry(state, judged.outcome):
        is_gone = state.tree.scope is CleanupScope.EVERYTHING and not state.tree.strays
        assert not books.spawned or (is_gone and books.answered), "two attempts at once"
    assert judged.outcome is expected, "the outcome before a commit"
    assert commits_files(judged) == (expected is Outcome.SUCCEEDED), "a commit of a bad run"
    if not commits_files(judged):
        return
    for commit, outcomes in OUTCOMES_OF_A_COMMIT.items():
        for requests, outcome in zip(LATE_REQUESTS, outcomes, strict=True):
            assert verdict(state, requests, 0, commit).outcome is outcome, (
                f"the outcome of {commit}"
            )


def _check_progress(before, after):
    moves = [(before.phase, after.phase)]
    for old, new in zip(before.stages, after.stages, strict=True):
        if new.phase is not old.phase:
            assert old.phase not in FINAL
            moves.append((old.phase, new.phase))
    moves += zip(before.outputs + before.write_ends, after.outputs + after.write_ends, strict=True)
    for old, new in moves:
        assert new is old or new.value > old.value
    assert before.exited_at in (None, after.exited_at)
    if before.tree.scope is CleanupScope.EVERYTHING and after.stages[0].pid is not None:
        assert after.tree.scope is CleanupScope.EVERYTHING


def _check_effect(books, before, after, event, effect):
    action, target = effect
    if action in ONCE:
        assert effect not in books.done, f"{effect} twice"
        books = books._replace(done=books.done | {effect})
    if action in (Action.TERMINATE, Action.KILL):
        assert books.ending or books.main_has_ended(after)
        assert target < books.spawned and target not in books.reaped
        assert target != books.blamed
    if action is Action.KILL and before.stages[target].phase is not StagePhase.ABANDONED:
        assert (Action.TERMINATE, target) in books.done
    if action in (Action.TERMINATE_STRAY, Action.KILL_STRAY):
        assert target not in map(pid_of, range(books.spawned))
        assert after.phase.value >= RunPhase.STOPPING.value
    if action is Action.TERMINATE_STRAY:
        (stage,) = [process.stage for process in event.found if process.pid == target]
        assert (Action.TERMINATE, stage) not in books.done, "its group has had the signal"
        told = any(done is Action.TERMINATE for done, _ in books.done)
        assert not (told and after.policy.stages_only), "only the stages were to be told"
        if after.policy.leftovers is CleanupScope.HOLDERS and not books.cause:
            is_unread = stage in _unread_stages(books, after)
            assert is_unread or "job" in _cuts(books, after), "a job that had let go is stopped"
    if action is Action.CLOSE_READ_ENDS:
        assert books.main_has_ended(after), "a producer would fail for its reader's leaving"
    if action is Action.SEARCH:
        assert (books.spawned or books.lost_a_spawn) and not books.searching
        if after.execs_by is not None and after.tree.phase is not TreePhase.ABANDONED:
            assert event.now >= after.execs_by, "a search before a lost spawn's exec"
        books = books._replace(searching=True)
    if action in (Action.FLUSH_OUTPUT, Action.CLOSE_OUTPUT, Action.CLOSE_WRITE_END):
        assert books.spawned
    if action is Action.CLOSE_WRITE_END and after.phase is not RunPhase.FINISHED:
        input_ended = target == 0 and isinstance(event, events.InputEnded)
        assert input_ended or target - 1 in books.ended_well, "a clean end after half the input"
    if action in (Action.DISOWN, Action.RELEASE):
        assert target < books.spawned and after.phase is RunPhase.FINISHED
    if action is Action.DISOWN:
        assert after.policy.leftovers in (CleanupScope.NOTHING, CleanupScope.HOLDERS)
        assert (Action.RELEASE, target) not in books.done
        assert after.tree.scope is not CleanupScope.EVERYTHING
    return books


def _check_state(books, state):
    assert (FINISH in books.done) == (state.phase is RunPhase.FINISHED)
    for index, stage in enumerate(state.stages):
        assert stage.pid == (pid_of(index) if index < books.spawned else None)
        assert stage.terminated in (BLANK, (Action.TERMINATE, index) in books.done)
        assert stage.killed in (BLANK, (Action.KILL, index) in books.done)
        if index < books.spawned and index not in books.reaped:
            unread = index > last_of(state) and state.phase.value >= RunPhase.STOPPING.value
            assert (stage.terminated or stage.killed) == (books.ending or unread)
            assert stage.killed == (state.phase in (RunPhase.KILLING, RunPhase.FINISHED))
        if index in books.ended_well and index != last_of(state):
            assert (Action.CLOSE_WRITE_END, index + 1) in books.done
    if books.ending and books.launching(state):
        assert (Action.WITHDRAW, 0) in books.done
    if any(stage.terminated is True for stage in state.stages[: last_of(state) + 1]):
        assert state.tree.scope is CleanupScope.EVERYTHING
    assert state.lost_a_spawn == books.lost_a_spawn, "a lost spawn is forgotten"
    if books.lost_a_spawn:
        assert state.tree.scope is CleanupScope.EVERYTHING, "a lost spawn is forgotten"
    if state.phase in (RunPhase.RUNNING, RunPhase.DRAINING) and deadline_of(state) is not None:
        assert next_tick(state) <= deadline_of(state), "it would sleep through the deadline"
    if state.phase is RunPhase.RUNNING and books.winds_down:
        assert next_tick(state) <= state.stop_at, "it would wind down for ever"
    if state.phase is RunPhase.FINISHED:
        _check_finished(books, state)


def _check_finished(books, state):
    policy = state.policy
    assert all(stage.phase in FINAL for stage in state.stages)
    assert state.tree.phase in (TreePhase.GONE, TreePhase.ABANDONED)
    assert all((Action.KILL_STRAY, pid) in books.done for pid in state.tree.strays)
    needed = state.tree.scope is not CleanupScope.NOTHING
    failed = (needed and not books.answered) or books.unidentified
    for stage in set(policy.remote) & set(range(books.spawned)):
        may_stay = state.tree.scope is not CleanupScope.EVERYTHING
        fine = {(stage, RemoteTree.GONE), (stage, RemoteTree.LEFT if may_stay else RemoteTree.GONE)}
        failed = failed or not fine & books.remote_trees
    assert verdict(filled(state)).search_failed == failed, "search_failed"
    assert next_tick(state) is None and state.exited_at is not None
    if state.cause is not BLANK:
        assert (state.payload is not None) == (state.cause is Outcome.TIMED_OUT)
        assert state.payload is None or state.payload.limit.clock is books.clock
    assert all((Action.RELEASE, index) in books.done for index in range(books.spawned))
    if books.spawned:
        producers = range(len(state.stages))
        held = [policy.fed, *(n != last_of(state) for n in producers)]
        assert [(Action.CLOSE_WRITE_END, n) in books.done for n in range(len(held))] == held
        for index in range(policy.outputs):
            closed = (Action.CLOSE_OUTPUT, index) in books.done
            assert closed or state.outputs[index] is PipePhase.CLOSING


# The meter

KEEPS = {"partial": MeterAction.KEEP_PARTIAL_SNAPSHOT, "complete": MeterAction.KEEP_SNAPSHOT}
ANSWERS = {
    metering.SampleTaken: MeterAction.TAKE_SAMPLE,
    metering.TreeChanged: MeterAction.AWAIT_CHANGE,
    metering.SnapshotTaken: MeterAction.TAKE_SNAPSHOT,
}
"""The effect that each of these events answers."""


class MeterBooks(NamedTuple):
    awaited: frozenset = frozenset()
    """The effects that are still to be answered."""
    owed: frozenset = frozenset()
    """The effects that would end the run, and that the meter has yet to pass on."""
    snapshot: str | None = None
    """A key of ``KEEPS``, or None if there is no snapshot or the deadline has moved since."""
    deadline: int | None = None
    saw_deadline: bool = False
    """Whether the snapshot that was planned for that deadline has been asked for."""
    is_explained: bool = False
    """Whether a timeout or a limit has become the run's cause."""


def check_meter_step(books, run, before, event, after, effects):
    """The meter's books after this step. ``run`` is the state of the run that it was shown."""
    if run.phase is RunPhase.FINISHED:
        assert not effects and metering.next_tick(after) is None, "it goes on after the end"
        return MeterBooks()
    books = books._replace(awaited=books.awaited - {ANSWERS.get(type(event))})
    books = _check_holding(books, run, before, event, after, effects)
    books = _check_snapshots(books, run, before, event, after, effects)
    for effect in effects:
        if effect in (MeterAction.TAKE_SAMPLE, MeterAction.AWAIT_CHANGE):
            assert run.policy.limits and not books.awaited - {MeterAction.TAKE_SNAPSHOT}
        if effect is MeterAction.TAKE_SAMPLE:
            assert run.phase is not RunPhase.KILLING, "a sample of a tree that has been killed"
        if effect in ANSWERS.values():
            books = books._replace(awaited=books.awaited | {effect})
    return books


def check_meter_at_rest(books, run, meter):
    """Once the run and its meter have both done all that an event called for."""
    if run.policy.limits and run.phase not in (RunPhase.KILLING, RunPhase.FINISHED):
        is_awaited = books.awaited - {MeterAction.TAKE_SNAPSHOT}
        is_owed = MeterAction.REPORT_USE in books.owed
        assert meter.sample_at is not None or is_awaited or is_owed, "the limits go unwatched"


def _check_holding(books, run, before, event, after, effects):
    """A sample is held if and only if it will end the run. It is passed on once, and soon."""
    news, ends_the_run = None, False
    if isinstance(event, events.Sampled):
        news = event
        if run.phase is RunPhase.RUNNING:
            ends_the_run = event.now - max(event.active_at, run.idle.progress_at) >= run.idle.window
    elif isinstance(event, metering.SampleTaken) and event.use is not None:
        news, ends_the_run = MeterAction.REPORT_USE, bool(_passed(run, event.most))

    is_due = (
        isinstance(event, metering.TimerFired) and books.owed and before.release_at <= event.now
    )
    owed, expected = books.owed, []
    if is_due or isinstance(event, metering.SnapshotTaken):
        owed, expected = frozenset(), [*owed]
    elif ends_the_run:
        assert owed or MeterAction.TAKE_SNAPSHOT in effects, "an ending with no snapshot"
        owed |= {news}
    elif news is not None:
        expected = [news]
    passed_on = [e for e in effects if e is MeterAction.REPORT_USE or isinstance(e, events.Sampled)]
    assert Counter(passed_on) == Counter(expected), "a sample is lost, early or doubled"
    if owed:
        latest = before.release_at if books.owed else event.now + LONGEST_SNAPSHOT_WAIT
        assert after.release_at is not None and after.release_at <= latest, "held for too long"
        assert metering.next_tick(after) <= after.release_at, "held for too long"
    return books._replace(owed=owed)


def _check_snapshots(books, run, before, event, after, effects):
    """One comes before each deadline. The latest is kept when a timeout or a limit ends the run."""
    if isinstance(event, metering.SnapshotTaken) and event.complete and books.snapshot:
        books = books._replace(snapshot="complete")
    expected = []
    if not books.is_explained and run.cause in (Outcome.TIMED_OUT, Outcome.RESOURCE_LIMIT):
        expected = [KEEPS[books.snapshot]] if books.snapshot else []
        books = books._replace(is_explained=True, snapshot=None)
    assert [each for each in effects if each in KEEPS.values()] == expected, (
        "the wrong tree is kept"
    )

    deadline = deadline_of(run) if run.phase is RunPhase.RUNNING else None
    if deadline != books.deadline:
        is_stale = deadline is not None and not books.owed
        snapshot = None if is_stale else books.snapshot
        books = books._replace(deadline=deadline, saw_deadline=False, snapshot=snapshot)
    if MeterAction.TAKE_SNAPSHOT in effects:
        books = books._replace(snapshot=None if books.is_explained else "partial")
        if deadline is not None and before.snapshot_at is not None:
            books = books._replace(saw_deadline=before.snapshot_at <= event.now)
    if deadline is not None and not books.saw_deadline:
        assert after.snapshot_at is not None, "no snapshot before the deadline"
        assert metering.next_tick(after) <= after.snapshot_at <= deadline
    if run.phase is RunPhase.STOPPING and before.phase is not run.phase and books.is_explained:
        assert after.snapshot_at is not None, "the CPU time that is used in the grace goes unseen"
    return books
