from typing import NamedTuple

import pytest

from cuprum._core import events, reducer
from cuprum._core.effects import Action, Effect
from cuprum._core.state import Outcome, PipePhase, Policy, RunPhase, StagePhase, State, TreePhase
from cuprum._core.timeouts import Clock
from cuprum._core.verdict import verdict
from cuprum.unittests.core import explorer, referee
from cuprum.unittests.core.blanks import blanker
from cuprum.unittests.core.explorer import LIMITED_SCOPES, SCOPES, Scope, explore, search

SMALL = Scope(1, fail_fast=(True,), output_lasts=False, strays=False)


@pytest.mark.parametrize("stages", SCOPES)
def test_every_reachable_state_keeps_the_promises_and_can_end(stages):
    states, steps = explore(stages)
    assert steps > states > 1000  # A search that shrank to nothing would pass everything.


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


@pytest.mark.parametrize("scope", explorer.TREE_SCOPES.values(), ids=explorer.TREE_SCOPES)
def test_so_does_every_state_of_a_tree_of_stages(scope):
    states, steps = search(scope)
    assert steps > states > 1000  # A search that shrank to nothing would pass everything.


@pytest.mark.parametrize("name", ["a substituted command", "a function"])
def test_the_search_notices_a_producer_whose_failure_ends_nothing(monkeypatch, name):
    monkeypatch.setattr(Policy, "fails_fast", lambda policy, stage: policy.fail_fast)
    with pytest.raises(AssertionError):
        search(explorer.TREE_SCOPES[name])


def test_the_search_notices_a_broken_pipe_that_is_excused_while_it_has_a_reader(monkeypatch):
    honest = reducer._ended_well
    monkeypatch.setattr(reducer, "_ended_well", lambda *facts: honest(*facts[:3], True))
    with pytest.raises(AssertionError):
        search(SMALL._replace(stages=2))


def test_the_search_notices_a_second_termination(monkeypatch):
    monkeypatch.setattr(reducer, "termination_targets", lambda phases, failed: range(len(phases)))
    with pytest.raises(AssertionError):
        explore(2)


def test_the_search_notices_a_wait_without_end(monkeypatch):
    monkeypatch.setattr(reducer, "_give_up", lambda state, now, out: state)
    with pytest.raises(AssertionError, match="cannot reach the end"):
        search(SMALL)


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
    def hiding(state):
        return verdict(state)._replace(search_failed=False)

    monkeypatch.setattr(referee, "verdict", hiding)
    with pytest.raises(AssertionError, match="search_failed"):
        search(SMALL)
