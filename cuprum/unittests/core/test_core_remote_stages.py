"""What a remote stage changes for the run around it. Times are in milliseconds."""

import pytest

from cuprum._core import events
from cuprum._core.limits import Use
from cuprum._core.state import Outcome, RemoteEnd, RemoteTree
from cuprum._core.verdict import unconfirmed_stages
from cuprum.unittests.core.test_core_examples import Run


@pytest.mark.parametrize(
    ("tree", "by_itself", "after_a_stop"),
    [(RemoteTree.GONE, [], []), (RemoteTree.LEFT, [], [0]), (RemoteTree.UNCONFIRMED, [0], [0])],
)
def test_a_remote_daemon_may_stay_unless_the_run_is_ended_early(tree, by_itself, after_a_stop):
    run = Run(2, remote=(0,))
    run(events.Exited, 1, 0, 0, False, Use(), False, RemoteEnd(tree))
    assert unconfirmed_stages(run.state) == by_itself
    run(events.Stopped, 2)
    assert unconfirmed_stages(run.state) == after_a_stop


def test_a_remote_stage_that_never_ended_is_unconfirmed_only_if_it_started():
    assert unconfirmed_stages(Run(2, spawn=1, remote=(0, 1)).state) == [0]


@pytest.mark.parametrize(
    ("remote", "failing_fast"), [((), []), ((0,), []), ((1,), [0]), ((2,), [0, 1])]
)
def test_a_stage_before_a_remote_one_always_fails_fast(remote, failing_fast):
    policy = Run(3, remote=remote, fail_fast=False).state.policy
    assert [stage for stage in range(3) if policy.fails_fast(stage)] == failing_fast


@pytest.mark.parametrize("tree", RemoteTree)
def test_the_verdict_admits_a_remote_tree_that_was_not_confirmed_gone(tree):
    run = Run(remote=(0,))
    run(events.Exited, 1, 0, 0, False, Use(), False, RemoteEnd(tree))
    assert run.verdict().search_failed is (tree is RemoteTree.UNCONFIRMED)


@pytest.mark.parametrize(
    ("end", "cause"),
    [(RemoteEnd(lost=True), Outcome.FAILED), (RemoteEnd(refused=True), Outcome.SPAWN_FAILED)],
)
def test_a_stage_that_is_lost_or_refused_stops_the_others_even_without_fail_fast(end, cause):
    run = Run(2, remote=(1,), fail_fast=False)
    assert run(events.Exited, 1, 1, None, False, Use(), False, end) == "TERMINATE:0"
    assert (run.state.cause, run.state.failed_stage) == (cause, 1)
