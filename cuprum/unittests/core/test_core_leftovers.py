"""Who is told to stop, and what follows for the output. Times are in milliseconds."""

import pytest

from cuprum._core import events, requests
from cuprum._core.state import Outcome, Writes
from cuprum.unittests.core.test_core_examples import GROUPS, Run


def with_a_leftover(writes, **policy):
    run = Run(**policy)
    run.exit(0, lingers=True)
    run.tick()
    run.found(5, (900, 0, writes), scope=GROUPS)
    return run


def stopped(run, *strays):
    assert run(events.Tick, 500).count("SEARCH") == 0
    run.tick()
    effects = run.found(505, *strays, scope=GROUPS)
    run.tick()
    run.found(520, scope=GROUPS)
    return effects


@pytest.mark.parametrize(
    ("writes", "outcome", "truncated"),
    [
        (Writes.NOTHING, Outcome.SUCCEEDED, False),
        (Writes.OUTPUT, Outcome.SUCCEEDED, True),
        (Writes.ATOMIC_FILE, Outcome.FAILED, True),
    ],
)
@pytest.mark.parametrize("stages_only", [False, True])
def test_a_leftover_that_is_stopped(writes, outcome, truncated, stages_only):
    run = with_a_leftover(writes, stages_only=stages_only)
    assert stopped(run, (901, 0), (900, 0, writes)) == "TERMINATE_STRAY:901 TERMINATE_STRAY:900"
    verdict = run.verdict()
    assert (verdict.outcome, verdict.truncated) == (outcome, truncated)
    assert (verdict.leftovers, verdict.returncode) == ((900, 901), 0)


def test_a_writer_that_ends_within_the_drain_cuts_nothing():
    run = with_a_leftover(Writes.ATOMIC_FILE)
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
    assert run.found(5, (900, 0, Writes.OUTPUT), (901, None), (902, 1)) == ""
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
    ("names_its_own", "has_had_it", "sent"),
    [(False, False, 1), (False, True, 0), (True, False, None), (True, True, None)],
)
def test_what_a_signal_to_the_host_sends(names_its_own, has_had_it, sent):
    assert requests.for_host_signal(7, 1, names_its_own, has_had_it) == events.Cancelled(7, sent)
