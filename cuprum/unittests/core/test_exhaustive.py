from typing import NamedTuple

import pytest

from cuprum._core import cuts, events, meter, reducer
from cuprum._core.deadlines import Clock
from cuprum._core.events import Action, Effect
from cuprum._core.meter import MeterAction
from cuprum._core.state import Outcome, PipePhase, Policy, RunPhase, StagePhase, State, TreePhase
from cuprum._core.verdict import Commit, verdict
from cuprum.unittests.core import explorer, referee
from cuprum.unittests.core.blanks import blanker
from cuprum.unittests.core.explorer import (
    LIMITED_SCOPES,
    SCOPES,
    Scope,
    explore,
    search,
    search_with_meter,
)

SMALL = Scope(1, fail_fast=(True,), output_lasts=False, strays=False)


def slow_but_for(scopes, *quick):
    """Parameters for a test of each scope. Only the quick ones are in the default run."""
    return [
        pytest.param(scope, id=name, marks=() if name in quick else pytest.mark.slow)
        for name, scope in scopes.items()
    ]


def test_every_state_of_a_small_pipeline_keeps_the_promises_and_can_end():
    states, steps = search(SMALL._replace(stages=2))
    assert steps > states > 1000  # A search that shrank to nothing would pass everything.


@pytest.mark.slow
@pytest.mark.parametrize("stages", SCOPES)
def test_every_reachable_state_keeps_the_promises_and_can_end(stages):
    states, steps = explore(stages)
    assert steps > states > 1000  # A search that shrank to nothing would pass everything.


@pytest.mark.slow
@pytest.mark.parametrize("stages", LIMITED_SCOPES)
def test_so_does_every_state_of_a_run_with_limits(stages):
    states, steps = search(LIMITED_SCOPES[stages])
    assert steps > states > 1000  # A search that shrank to nothing would pass everything.


def test_the_search_notices_a_limit_that_is_overlooked(monkeypatch):
    monkeypatch.setattr(reducer, "excess", lambda limits, use: None)
    with pytest.raises(AssertionError):
        search(SMALL._replace(limits=explorer.LIMITS))


def test_the_search_notices_grace_past_a_limit(monkeypatch):
    def lenient(state, passed, now, out):
        state = state if state.cause else state._replace(exceeded=passed)
        return reducer._end_early(state, Outcome.RESOURCE_LIMIT, now, out)

    monkeypatch.setattr(reducer, "_exceed", lenient)
    with pytest.raises(AssertionError, match="grace past a limit"):
        search(SMALL._replace(limits=explorer.LIMITS))


@pytest.mark.parametrize(
    "scope", slow_but_for(explorer.SPECIAL_SCOPES, "a lost spawn", "jobs by default")
)
def test_so_does_every_state_of_a_special_kind_of_run(scope):
    states, steps = search(scope)
    assert steps > states > 1000  # A search that shrank to nothing would pass everything.


@pytest.mark.parametrize("name", ["a substituted command", "a function", "a remote consumer"])
def test_the_search_notices_a_producer_whose_failure_ends_nothing(monkeypatch, name):
    monkeypatch.setattr(Policy, "fails_fast", lambda policy, stage: policy.fail_fast)
    with pytest.raises(AssertionError):
        search(explorer.SPECIAL_SCOPES[name])


def test_the_search_notices_a_broken_pipe_that_is_excused_while_it_has_a_reader(monkeypatch):
    honest = reducer._ended_well
    monkeypatch.setattr(reducer, "_ended_well", lambda *facts: honest(*facts[:3], True))
    with pytest.raises(AssertionError):
        search(SMALL._replace(stages=2))


def test_the_search_notices_a_second_termination(monkeypatch):
    monkeypatch.setattr(reducer, "termination_targets", lambda phases, failed: range(len(phases)))
    with pytest.raises(AssertionError):
        explore(2)


@pytest.mark.slow
def test_the_search_notices_a_wait_without_end(monkeypatch):
    monkeypatch.setattr(reducer, "_give_up", lambda state, now, out: state)
    with pytest.raises(AssertionError, match="cannot reach the end"):
        search(SMALL)


@pytest.mark.slow
def test_the_search_notices_the_types_of_event_that_it_never_sent(monkeypatch):
    class Novel(NamedTuple):
        now: int

    fewer = [each for each in explorer.AT_ANY_TIME if not isinstance(each, events.BudgetMoved)]
    monkeypatch.setattr(explorer, "AT_ANY_TIME", fewer)
    monkeypatch.setattr(events, "Event", events.Event | Novel)
    with pytest.raises(AssertionError, match=r"^never sent: BudgetMoved, Novel\b"):
        search(SMALL)


def terminate_again(monkeypatch, kind, when):
    """On this kind of event, a live stage that has been terminated is terminated once more."""
    honest = reducer._HANDLERS[kind]

    def sabotaged(state, event, out):
        for index, stage in enumerate(state.stages):
            if stage.phase in (StagePhase.TERMINATING, StagePhase.KILLING) and when(state, event):
                out.append(Effect(Action.TERMINATE, index))
        return honest(state, event, out)

    monkeypatch.setitem(reducer._HANDLERS, kind, sabotaged)


EVENTS = {
    "waiter left": (events.WaiterLeft, lambda event: True),
    "budget lifted": (events.BudgetMoved, lambda event: event.limit is None),
    "budget binds": (events.BudgetMoved, lambda event: event.limit == explorer.BINDING_BUDGET),
    "budget slack": (events.BudgetMoved, lambda event: event.limit == explorer.SLACK_BUDGET),
    "budget spent": (events.BudgetMoved, lambda event: event.limit == explorer.SPENT_BUDGET),
}


@pytest.mark.parametrize(("kind", "when"), EVENTS.values(), ids=EVENTS)
def test_the_search_notices_a_second_termination_on_an_event(monkeypatch, kind, when):
    terminate_again(monkeypatch, kind, lambda state, event: when(event))
    with pytest.raises(AssertionError, match=r"TERMINATE.* twice"):
        explore(1)


def exited(state):
    return [stage for stage in state.stages if stage.phase is StagePhase.EXITED]


KEPT = {
    "cause": lambda state: state.cause is Outcome.STOPPED,
    "cancelled": lambda state: state.phase is RunPhase.KILLING and not state.cancelled,
    "fired": lambda state: state.fired and state.fired.clock is Clock.BUDGET,
    "outputs": lambda state: PipePhase.CUT in state.outputs,
    "searched": lambda state: state.tree.searched,
    "terminated": lambda state: (
        state.phase is RunPhase.STOPPING
        and state.tree.phase is TreePhase.UNTOUCHED
        and state.stages[1].phase is StagePhase.EXITED
        and state.stages[1].terminated
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("when", KEPT.values(), ids=KEPT)
def test_the_search_notices_a_second_termination_that_depends_on_history(monkeypatch, when):
    terminate_again(monkeypatch, events.InputEnded, lambda state, event: when(state))
    with pytest.raises(AssertionError, match=r"TERMINATE.* twice"):
        search(SMALL._replace(stages=2, output_lasts=True))


BLANKED = {
    "State.failed_stage": lambda state: state.failed_stage is not None,
    "State.overran": lambda state: state.overran,
    "State.waiter_left": lambda state: state.waiter_left is True,
    "State.signal": lambda state: state.signal == 2,
    "State.budget": lambda state: state.budget is None,
    "Stage.returncode": lambda state: any(stage.returncode == 1 for stage in exited(state)),
    "Stage.killed": lambda state: any(stage.killed for stage in exited(state)),
    "Stage.terminated": lambda state: (
        state.phase is RunPhase.KILLING and any(stage.terminated for stage in exited(state))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("field", BLANKED)
def test_the_search_notices_a_second_termination_that_depends_on_a_blank(monkeypatch, field):
    terminate_again(monkeypatch, events.InputEnded, lambda state, event: BLANKED[field](state))
    with pytest.raises(AssertionError, match=f"the reducer reads {field},"):
        search(SMALL._replace(stages=2))


def test_the_search_notices_that_it_blanked_too_early(monkeypatch):
    monkeypatch.setattr(explorer, "blank_reports", blanker(State, "cancelled"))
    with pytest.raises(AssertionError, match=r"the reducer reads State\.cancelled,"):
        search(SMALL)


@pytest.mark.parametrize(
    ("kind", "field"), [(events.BudgetMoved, "budget"), (events.WaiterLeft, "waiter_left")]
)
def test_the_search_notices_an_ignored_event(monkeypatch, kind, field):
    monkeypatch.setitem(reducer._HANDLERS, kind, lambda state, event, out: state)
    with pytest.raises(AssertionError, match=f"{field} is misrecorded"):
        search(SMALL)


def test_the_search_notices_a_timer_that_overlooks_the_budget(monkeypatch):
    def overlooking(state):
        return reducer.next_tick(state._replace(budget=None))

    monkeypatch.setattr(referee, "next_tick", overlooking)
    with pytest.raises(AssertionError, match="sleep through the deadline"):
        search(SMALL)


def test_the_search_notices_a_failed_search_taken_for_an_answer(monkeypatch):
    def trusting(state, event, out):
        state = reducer._on_searched(state, event, out)
        return state._replace(tree=state.tree._replace(searched=True))

    monkeypatch.setitem(reducer._HANDLERS, events.Searched, trusting)
    with pytest.raises(AssertionError, match="searched is misrecorded"):
        search(SMALL)


def test_the_search_notices_a_verdict_that_hides_a_failed_search(monkeypatch):
    def hiding(*facts):
        return verdict(*facts)._replace(search_failed=False)

    monkeypatch.setattr(referee, "verdict", hiding)
    with pytest.raises(AssertionError, match="search_failed"):
        search(SMALL)


# Lost spawns

LOSING = explorer.SPECIAL_SCOPES["a lost spawn"]


@pytest.mark.parametrize("phase", [StagePhase.PENDING, StagePhase.ABANDONED])
def test_the_search_notices_a_lost_spawn_that_is_not_searched_for(monkeypatch, phase):
    def forgetting(state, event, out):
        if state.stages[event.stage].phase is phase:
            event = event._replace(may_have_started=False)
        return reducer._on_spawn_failed(state, event, out)

    monkeypatch.setitem(reducer._HANDLERS, events.SpawnFailed, forgetting)
    with pytest.raises(AssertionError, match="a lost spawn is forgotten"):
        search(LOSING)


def test_the_search_notices_a_search_that_comes_before_a_lost_spawn_has_its_mark(monkeypatch):
    honest = reducer._search_time
    monkeypatch.setattr(reducer, "_search_time", lambda s: honest(s._replace(execs_by=None)))
    with pytest.raises(AssertionError, match="before a lost spawn's exec"):
        search(LOSING)


# Commits


@pytest.mark.parametrize("ignored", [Commit.UNFINISHED, Commit.DONE])
def test_the_search_notices_a_verdict_that_ignores_the_commit(monkeypatch, ignored):
    def ignoring(state, requests=(), dropped=0, commit=Commit.NOT_TRIED):
        return verdict(state, requests, dropped, Commit.NOT_TRIED if commit is ignored else commit)

    monkeypatch.setattr(referee, "verdict", ignoring)
    with pytest.raises(AssertionError, match=f"the outcome of {ignored}"):
        search(SMALL)


def test_the_search_notices_a_half_written_file_that_would_be_committed(monkeypatch):
    monkeypatch.setattr(
        "cuprum._core.verdict.cut_of_run", lambda state: cuts.unasked_cut(state, cuts.Taker.CALLER)
    )
    with pytest.raises(AssertionError, match=r"the outcome before a commit|a cut is excused"):
        search(explorer.SPECIAL_SCOPES["an atomic file"])


# Cuts


def test_the_search_notices_a_job_that_is_cut_off_in_silence(monkeypatch):
    monkeypatch.setattr(cuts, "cut_off_a_job", lambda state: state.tree.stopped_a_holder)
    with pytest.raises(AssertionError, match="a cut for"):
        search(explorer.SPECIAL_SCOPES["jobs by default"])


def test_the_search_notices_a_job_that_is_stopped_although_it_has_let_go(monkeypatch):
    monkeypatch.setattr(reducer, "_is_still_awaited", lambda state, stray: True)
    with pytest.raises(AssertionError, match="had let go"):
        search(explorer.SPECIAL_SCOPES["jobs by default"])


def test_the_search_notices_an_attempt_that_starts_beside_the_last(monkeypatch):
    monkeypatch.setattr("cuprum._core.verdict._could_not_look", lambda state: False)
    monkeypatch.setattr(referee, "_check_finished", lambda books, state: None)
    with pytest.raises(AssertionError, match="two attempts at once"):
        search(explorer.SPECIAL_SCOPES["an attempt"])


# The meter


@pytest.mark.parametrize("scope", slow_but_for(explorer.METER_SCOPES, "an idle limit"))
def test_so_does_every_state_of_a_run_with_its_meter(scope):
    states, steps = search_with_meter(scope)
    assert steps > states > 1000  # A search that shrank to nothing would pass everything.


def never_holding(state, effect, now, out):
    out.append(effect)
    return state


def prolonging(state, effect, now, out, honest=meter._hold):
    return honest(state, effect, now, out)._replace(release_at=explorer.FUTURE)


def never_pacing(state, run, event, out, honest=meter._on_sample_taken):
    return honest(state, run, event, out)._replace(sample_at=None)


def always_keeping(state, out):
    out.append(MeterAction.KEEP_SNAPSHOT)
    return state._replace(snapshot=meter.SnapshotPhase.KEPT)


FAULTY_METERS = {
    "an ending with no snapshot": ("_hold", never_holding),
    "held for too long": ("_hold", prolonging),
    "a sample is lost": ("_release", lambda state, out: state._replace(held=(), release_at=None)),
    "the limits go unwatched": ("_on_sample_taken", never_pacing),
    "a sample of a tree that has been killed": ("_PHASES_WITH_LIMITS", tuple(RunPhase)),
    "the wrong tree is kept": ("_keep_snapshot", always_keeping),
    "no snapshot before the deadline": ("snapshot_time", lambda length, ends_at: None),
}


@pytest.mark.parametrize("complaint", FAULTY_METERS)
def test_the_search_notices_a_faulty_meter(monkeypatch, complaint):
    monkeypatch.setattr(meter, *FAULTY_METERS[complaint])
    with pytest.raises(AssertionError, match=complaint):
        search_with_meter(explorer.METER_SCOPES["both"])
