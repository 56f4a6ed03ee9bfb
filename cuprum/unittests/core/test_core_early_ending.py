import pytest

from cuprum._core import early_ending
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.early_ending import Move, Seen
from cuprum._core.state import CleanupScope
from cuprum.unittests.core.hand_over_search import search
from cuprum.unittests.core.test_core_examples import MS, Run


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


def ignoring_jobs(policy, code, lingers, honest=early_ending.ended_early):
    return honest(policy, code, False)


def ignoring_the_budget(timeout, budget, now, honest=early_ending.hand_over_time):
    return honest(timeout, None, now)


def ignoring_idleness(policy, has_work_meanwhile, honest=early_ending.may_end_early):
    return honest(policy._replace(limits=None), False)


@pytest.mark.parametrize(
    ("name", "sabotaged", "complaint"),
    [
        ("next_move", ignoring_the_pipes, "work left to do"),
        ("next_move", ignoring_max_output, "past max_output"),
        ("next_move", waiting_on_after_output, "left unattended"),
        ("ended_early", ignoring_jobs, "work left to do"),
        ("hand_over_time", ignoring_the_budget, "something is due"),
        ("may_end_early", ignoring_idleness, "something is due|another state"),
        ("is_swept_up", lambda at, has, had, now: now >= at, "left unattended"),
        ("is_swept_up", lambda at, has, had, now: has and had, "something is due|left unattended"),
    ],
)
def test_the_search_notices_a_wrong_decision(monkeypatch, name, sabotaged, complaint):
    monkeypatch.setattr(early_ending, name, sabotaged)
    with pytest.raises(AssertionError, match=complaint):
        search()


# The search would also pass if every run were handed over, so these examples show which are not.


def may_end_early(leftovers=CleanupScope.HOLDERS, **options):
    return early_ending.may_end_early(Run(leftovers=leftovers, **options).state.policy, False)


@pytest.mark.parametrize("leftovers", [CleanupScope.HOLDERS, CleanupScope.NOTHING])
def test_a_simple_run_is_unsupervised_for_half_a_second(leftovers):
    assert may_end_early(leftovers)
    assert early_ending.hand_over_time(None, None, 7 * MS) == 507 * MS


@pytest.mark.parametrize(
    "options",
    [{"stages": 2}, {"functions": (0,)}, {"remote": (0,)}, {"leftovers": CleanupScope.GROUPS}],
)
def test_any_other_run_is_supervised_from_the_start(options):
    assert not may_end_early(**options)


def test_the_hand_over_leaves_two_sweeps_before_the_snapshot_for_a_deadline():
    timeout = Deadline(Clock.TIMEOUT, 100 * MS, 100 * MS)  # Its snapshot is due at 80.
    assert early_ending.hand_over_time(timeout, None, 0) == 30 * MS
    assert early_ending.hand_over_time(timeout, None, 30 * MS) is None


@pytest.mark.parametrize(
    ("left", "hand_over_at"), [(600, 350), (749, 499), (750, 500), (9000, 500)]
)
def test_a_long_budget_that_is_running_out_brings_the_hand_over_forward(left, hand_over_at):
    budget = Deadline(Clock.BUDGET, 100_000 * MS, left * MS)  # Its snapshot is 200 ms ahead.
    assert early_ending.hand_over_time(None, budget, 0) == hand_over_at * MS


@pytest.mark.parametrize(("max_output", "most"), [(None, 4095), (10, 10)])
def test_a_run_is_concluded_only_if_its_output_is_small_and_allowed(max_output, most):
    assert early_ending.next_move(Seen(True, 2, most), 2, max_output, 0, 9)[0] is Move.CONCLUDE
    assert early_ending.next_move(Seen(True, 2, most + 1), 2, max_output, 0, 9)[0] is Move.HAND_OVER


def test_a_process_that_has_printed_has_two_milliseconds_in_which_to_exit():
    assert early_ending.next_move(Seen(False, 0, 1), 2, None, MS, 500 * MS) == (Move.WAIT, 3 * MS)


def test_a_run_is_handed_over_as_soon_as_its_time_has_come():
    assert early_ending.next_move(Seen(False, 0, 0), 2, None, 9, 9)[0] is Move.HAND_OVER
    assert [early_ending.is_swept_up(9, False, False, now) for now in (8, 9)] == [False, True]


@pytest.mark.parametrize(("has_news", "had_news"), [(True, False), (False, True)])
def test_a_caller_that_is_only_a_moment_behind_keeps_its_run(has_news, had_news):
    assert not early_ending.is_swept_up(9, has_news, had_news, 0)
