"""Substituted stages, functions and retries, by their plainest examples. Times are in ms."""

import pytest

from cuprum._core import batch, events
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.state import CleanupScope, Outcome
from cuprum._core.verdict import Verdict, may_retry, retry_time, retry_wait, verdict
from cuprum.unittests.core.test_core_examples import GROUPS, Run


def test_a_substituted_stage_that_ends_well_ends_its_readers_input():
    run = Run(stages=2, substituted=1, fail_fast=False)
    assert run.exit(1, stage=1) == "CLOSE_WRITE_END:2"
    assert run.exit(2) == "RELEASE:0 RELEASE:1 FINISH:0"
    assert (run.verdict().outcome, run.state.exited_at) == (Outcome.SUCCEEDED, 2_000_000)


@pytest.mark.parametrize(
    ("policy", "producer"), [({"substituted": 1}, 1), ({"functions": (0,)}, 0)]
)
def test_its_failure_and_a_functions_end_the_reader_even_without_fail_fast(policy, producer):
    run = Run(stages=2, fail_fast=False, **policy)
    assert run.exit(1, stage=producer, code=3) == f"TERMINATE:{1 - producer}"


def test_the_main_pipelines_last_stage_is_not_excused_a_broken_pipe():
    run = Run(stages=2, substituted=1)
    run.exit(1, stage=1)
    run.exit(2, code=-13, reader_left=True)
    assert (run.verdict().outcome, run.state.failed_stage) == (Outcome.FAILED, 0)


def test_an_unread_pipeline_gets_the_drain_and_is_then_stopped_without_blame():
    run = Run(stages=4, substituted=3, leftovers=CleanupScope.NOTHING)
    assert run.exit(1) == "CLOSE_READ_ENDS:0"
    assert (run.exit(2, stage=1), run.exit(3, stage=2, code=1)) == ("CLOSE_WRITE_END:2", "")
    assert run.tick() == (501, "TERMINATE:3")
    assert "FINISH" in run.exit(502, stage=3, code=-15)
    assert run.verdict()[:2] == (Outcome.SUCCEEDED, 0) and run.state.exited_at == 502_000_000


def test_a_caller_that_left_makes_a_run_late_though_an_unread_stage_was_stopped():
    run = Run(stages=2, substituted=1, leftovers=CleanupScope.NOTHING)
    run(events.WaiterLeft, 1)
    run.exit(2)
    assert run.tick() == (502, "TERMINATE:1")
    run.exit(503, stage=1, code=-15)
    assert verdict(run.state) == Verdict(Outcome.SUCCEEDED, 0, True, False, ())


def test_what_an_unread_stage_leaves_in_its_group_is_looked_for():
    run = Run(stages=2, substituted=1)
    run.exit(1)
    assert (run.exit(2, stage=1, code=-13, reader_left=True), run.state.tree.scope) == (
        "CLOSE_WRITE_END:2 SEARCH:0",
        GROUPS,
    )


@pytest.mark.parametrize(("at", "cause"), [(10_000, None), (10_001, Outcome.TIMED_OUT)])
def test_a_reader_that_ends_before_the_last_spawn(at, cause):
    run = Run(stages=2, substituted=1, spawn=1)
    assert run.exit(1) == ""
    effects = run(events.Spawned, at, 1, 101)
    assert (run.state.cause, effects) == (cause, "TERMINATE:1" if cause else "CLOSE_READ_ENDS:0")


def failed(stage=0, **policy):
    run = Run(stages=2, **{"has_attempts_left": True, **policy})
    run.exit(1, stage=stage, code=1)
    return run


def test_only_a_commands_own_failure_or_timeout_is_retried():
    cancelled, aborted = failed(), Run(has_attempts_left=True)
    cancelled(events.Cancelled, 2)
    aborted(events.Aborted, 1, Outcome.FAILED)
    assert may_retry(failed().state, Outcome.FAILED)
    for run in (cancelled, aborted, failed(functions=(0,)), failed(has_attempts_left=False)):
        assert not may_retry(run.state, Outcome.FAILED)
    assert not may_retry(failed().state, Outcome.SPAWN_FAILED)
    for clock in Clock:
        state = Run(has_attempts_left=True).state._replace(fired=Deadline(clock, 1, 1))
        assert may_retry(state, Outcome.TIMED_OUT) is (clock is not Clock.BUDGET)


@pytest.mark.parametrize("doubt", [{"strays": (7,)}, {"unidentified": True}])
def test_there_is_no_retry_while_a_process_may_be_left(doubt):
    state = failed().state
    assert not may_retry(state._replace(tree=state.tree._replace(**doubt)), Outcome.FAILED)


def test_the_wait_doubles_up_to_a_point_and_ends_with_the_budget():
    assert [retry_wait(made, 5, 30) for made in range(1, 6)] == [5, 10, 20, 30, 30]
    assert [retry_wait(made, 50, 30) for made in (1, 2)] == [50, 50]
    assert retry_wait(10**9, 1, None) == 2**40
    assert retry_wait(9, 5, 40, 0.25) == 30
    assert retry_time(120, None) == 120
    assert [retry_time(120, Deadline(Clock.BUDGET, 1, end)) for end in (110, 130)] == [110, 120]


def test_a_dry_run_does_not_stop_a_batch():
    assert not batch.is_stopped(batch.after_run(batch.Tally(True, None), Outcome.SKIPPED, None))


@pytest.mark.parametrize(("code", "outcome"), [(0, Outcome.SUCCEEDED), (1, Outcome.FAILED)])
@pytest.mark.parametrize("input_first", [True, False])
def test_a_standard_call_is_at_work_until_its_pipes_end(code, outcome, input_first):
    run = Run(outputs=1, fed=True, waits_for_pipes=True)
    assert (run.exit(1, code=code), run.next, run.state.cause) == ("", 10_000, None)
    ends = [(events.OutputEnded, 7, 0, True), (events.InputEnded, 7)]
    first, last = reversed(ends) if input_first else ends
    assert "FINISH" not in run(*first) and "FINISH" in run(*last)
    assert (run.verdict().outcome, run.state.exited_at) == (outcome, 7_000_000)


def test_its_deadline_then_ends_the_job_that_holds_them():
    run = Run(outputs=1, waits_for_pipes=True, leftovers=CleanupScope.NOTHING)
    run.exit(1, code=1, lingers=True)
    assert (run.tick(), run.state.cause) == ((10_000, "SEARCH:0"), Outcome.TIMED_OUT)
    assert run.found(10_001, (900, 0)) == "TERMINATE_STRAY:900"
