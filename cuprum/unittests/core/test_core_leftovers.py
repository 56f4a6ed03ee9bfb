"""Who is told to stop, and what follows for the output. Times are in milliseconds."""

import pytest

from cuprum._core import events, requests
from cuprum._core.state import CleanupScope, Outcome
from cuprum.unittests.core.test_core_examples import GROUPS, Run


def with_a_leftover(holds_output, **policy):
    run = Run(**policy)
    run.exit(0, lingers=True)
    run.tick()
    run.found(5, (900, 0, holds_output), scope=GROUPS)
    return run


def stopped(run, *strays):
    assert run(events.Tick, 500).count("SEARCH") == 0
    run.tick()
    effects = run.found(505, *strays, scope=GROUPS)
    run.tick()
    run.found(520, scope=GROUPS)
    return effects


@pytest.mark.parametrize(
    ("holds_output", "chose_leftovers", "outcome"),
    [
        (False, False, Outcome.SUCCEEDED),
        (True, True, Outcome.SUCCEEDED),
        (True, False, Outcome.FAILED),
    ],
)
@pytest.mark.parametrize("stages_only", [False, True])
def test_a_leftover_that_is_stopped(holds_output, chose_leftovers, outcome, stages_only):
    run = with_a_leftover(holds_output, stages_only=stages_only, chose_leftovers=chose_leftovers)
    effects = stopped(run, (901, 0), (900, 0, holds_output))
    assert effects == "TERMINATE_STRAY:901 TERMINATE_STRAY:900"
    verdict = run.verdict()
    assert (verdict.outcome, verdict.truncated) == (outcome, holds_output)
    assert (verdict.leftovers, verdict.returncode) == ((900, 901), 0)


BY_DEFAULT = {"leftovers": CleanupScope.HOLDERS, "chose_leftovers": False}


def test_by_default_a_job_runs_on_as_soon_as_it_has_let_go():
    run = with_a_leftover(True, **BY_DEFAULT)
    run.tick()
    assert run.found(15, (900, 0, False), scope=GROUPS) == "DISOWN:0 RELEASE:0 FINISH:0"
    assert run.verdict() == (Outcome.SUCCEEDED, 0, False, False, (), False, ())


@pytest.mark.parametrize(("holds_output", "outcome"), [(None, "FAILED"), (False, "SUCCEEDED")])
def test_a_pipe_that_is_cut_is_put_down_to_a_job_unless_a_search_has_ruled_that_out(
    holds_output, outcome
):
    run = with_a_leftover(holds_output, outputs=1, **BY_DEFAULT)
    assert run(events.Tick, 500) == "FLUSH_OUTPUT:0"
    run(events.OutputEnded, 500, 0, False)
    run.tick()
    run.found(505, scope=GROUPS)  # The job has died of the broken pipe.
    assert (run.verdict().outcome.name, run.verdict().truncated) == (outcome, True)


def test_a_writer_that_ends_within_the_drain_cuts_nothing():
    run = with_a_leftover(True)
    run.tick()
    run.found(20, scope=GROUPS)
    assert run.verdict()[:4] == (Outcome.SUCCEEDED, 0, False, False)


@pytest.mark.parametrize(("cut", "outcome"), [(0, Outcome.SUCCEEDED), (1, Outcome.FAILED)])
def test_only_the_atomic_files_own_pipe_has_to_be_whole(cut, outcome):
    run = Run(outputs=2, atomic_outputs=(1,))
    run.exit(0)
    for output in range(2):
        run(events.OutputEnded, 1, output, output != cut)
    assert run.verdict().outcome is outcome


def test_where_a_stage_alone_is_told_its_strays_are_only_killed():
    run = Run(stages=2, stages_only=True)
    assert run.exit(0, code=1) == "TERMINATE:1"
    run.tick()
    assert run.found(5, (900, 0, True), (901, None), (902, 1)) == ""
    assert run.tick() == (2000, "KILL:1 KILL_STRAY:900 KILL_STRAY:901 KILL_STRAY:902")
    run.exit(2001, stage=1, code=-9)
    run.found(2002)
    assert (run.verdict().leftovers, run.verdict().truncated) == ((), False)


def test_a_stray_that_died_since_the_search_is_no_survivor():
    run = Run()
    run(events.Stopped, 0)
    run.tick()
    run.found(5, (900, None), (901, None))
    run.tick()
    run.exit(2001, code=-9)
    run(events.Tick, 2500, (900,))
    assert run.verdict().survivors == (901,)


@pytest.mark.parametrize(
    ("names_its_own", "was_delivered", "sent"),
    [(False, False, 1), (False, True, 0), (True, False, None), (True, True, None)],
)
def test_what_a_signal_to_the_host_sends(names_its_own, was_delivered, sent):
    assert requests.for_program_signal(7, 1, names_its_own, was_delivered) == events.Cancelled(
        7, sent
    )


@pytest.mark.parametrize("leftovers", CleanupScope)
def test_nothing_of_a_failed_attempt_runs_on_beside_the_next(leftovers):
    run = Run(leftovers=leftovers, has_attempts_left=True)
    assert run.exit(1, code=1) == "SEARCH:0"
    run.found(2, (900, None))
    run(events.Tick, 501)
    run.tick()
    assert run.found(506, (900, None)) == "TERMINATE_STRAY:900"


def test_an_attempt_that_succeeds_is_spared_the_search():
    assert Run(has_attempts_left=True).exit(1).endswith("FINISH:0")


def test_stopping_a_job_that_holds_the_output_is_reported_when_all_leftovers_have_to_go():
    run = Run(leftovers=CleanupScope.EVERYTHING)
    run.exit(0)
    run(events.Tick, 500)
    run.tick()
    assert run.found(505, (900, 0, True)) == "TERMINATE_STRAY:900"
    run.tick()
    run.found(520)
    assert run.verdict().truncated


def test_stopping_the_job_of_a_substituted_stage_that_nobody_reads_loses_nothing():
    run, job = Run(2, substituted=1, **BY_DEFAULT), (900, 1, True)
    run.exit(0)
    run.tick()
    run.found(5, job, scope=GROUPS)
    assert not run.state.tree.may_hold_pipes
    assert run(events.Tick, 500) == "TERMINATE:1"
    run.exit(501, stage=1, code=-15)
    run.found(502, job, scope=GROUPS)
    run.tick()
    run.found(520, scope=GROUPS)
    assert (run.verdict().outcome, run.verdict().truncated) == (Outcome.SUCCEEDED, False)
