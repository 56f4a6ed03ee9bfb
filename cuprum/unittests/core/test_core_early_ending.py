import pytest

from cuprum._core import early_ending
from cuprum._core.early_ending import Move
from cuprum.unittests.core.hand_over_search import search


def test_every_history_ends_as_the_reducer_would_or_is_handed_over_in_time():
    states, conclusions = search()
    assert states > conclusions > 1000  # A search that shrank to nothing would pass everything.


def ignoring_the_pipes(seen, outputs, *rest, honest=early_ending.next_move):
    return honest(seen._replace(ended_pipes=outputs) if seen.has_exited else seen, outputs, *rest)


def ignoring_max_output(seen, outputs, most, *rest, honest=early_ending.next_move):
    return honest(seen, outputs, None, *rest)


def waiting_on_after_output(seen, *rest, honest=early_ending.next_move):
    move, at = honest(seen, *rest)
    return move, rest[-1] if move is Move.WAIT else at


def ignoring_jobs(policy, pid, exit, honest=early_ending.ended_early):
    return honest(policy, pid, exit._replace(lingers=False))


def ignoring_the_budget(state, now, honest=early_ending.hand_over_time):
    return honest(state._replace(budget=None), now)


def ignoring_idleness(state, now, honest=early_ending.hand_over_time):
    return honest(state._replace(policy=state.policy._replace(limits=None), idle=None), now)


@pytest.mark.parametrize(
    ("name", "sabotaged", "complaint"),
    [
        ("next_move", ignoring_the_pipes, "work left to do"),
        ("next_move", ignoring_max_output, "past max_output"),
        ("next_move", waiting_on_after_output, "left unattended"),
        ("ended_early", ignoring_jobs, "work left to do"),
        ("hand_over_time", ignoring_the_budget, "something is due"),
        ("hand_over_time", ignoring_idleness, "something is due|another state"),
        ("is_swept_up", lambda at, has_news, now: now >= at, "left unattended"),
        ("is_swept_up", lambda at, has_news, now: has_news, "something is due|left unattended"),
    ],
)
def test_the_search_notices_a_wrong_decision(monkeypatch, name, sabotaged, complaint):
    monkeypatch.setattr(early_ending, name, sabotaged)
    with pytest.raises(AssertionError, match=complaint):
        search()
