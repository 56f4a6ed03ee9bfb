"""Which error wins when several things have gone wrong. Times are in milliseconds."""

import pytest

from cuprum._core import events, requests
from cuprum._core.state import Outcome, RemoteEnd, StopReason
from cuprum._core.verdict import ErrorSource, error_source, winning_interruption
from cuprum.unittests.core.test_core_examples import Run, Use


def source(run, outcome, *outside, check=True):
    found = error_source(run.state, Outcome[outcome], check, [ErrorSource[n] for n in outside])
    return found and found.name


def test_the_users_own_exception_wins_even_over_a_success():
    outside = ["USER_CODE", "SIGNAL_HANDLER", "SUPERVISOR_CRASH"]
    for outcome in ("SUCCEEDED", "TIMED_OUT"):
        assert [source(Run(), outcome, *outside[n:]) for n in range(3)] == outside


def test_a_signal_to_the_program_counts_only_for_a_run_that_it_cancelled():
    outcomes = ["CANCELLED", "TIMED_OUT", "SUCCEEDED"]
    found = [source(Run(), each, "PROGRAM_SIGNAL") for each in outcomes]
    assert found == ["PROGRAM_SIGNAL", "TIMEOUT", None]


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("RESOURCE_LIMIT",) * 2,
        ("OUTPUT_LIMIT",) * 2,
        ("SPAWN_FAILED", "SPAWN"),
        ("SUCCEEDED", None),
    ],
)
def test_the_outcome_wins_over_a_system_call_that_failed(outcome, expected):
    assert source(Run(), outcome, "SYSTEM_CALL", check=False) == expected


def test_only_an_exit_code_is_excused_by_check():
    code, function, lost = Run(), Run(functions=(0,)), Run(remote=(0,))
    code.exit(1, code=1)
    function.exit(1, code=1)
    lost(events.Exited, 1, 0, None, False, Use(), False, RemoteEnd(lost=True))
    found = [
        source(run, "FAILED", check=check)
        for check in (True, False)
        for run in (code, function, lost)
    ]
    assert found == ["EXIT_CODE", "FUNCTION", "CONNECTION", None, "FUNCTION", "CONNECTION"]


def test_a_cut_is_the_last_explanation():
    run = Run()
    run(events.Stopped, 1, StopReason.OUT_OF_GRACE)
    assert [source(run, "STOPPED", *each) for each in ([], ["SYSTEM_CALL"])] == [
        "CUT",
        "SYSTEM_CALL",
    ]


def test_the_first_interruption_wins_unless_the_program_is_to_end():
    first, second, ctrl_c, exit = ValueError(), OSError(), KeyboardInterrupt(), SystemExit()
    assert winning_interruption([first, second]) is first
    assert winning_interruption([first, ctrl_c, exit, second]) is exit
    assert winning_interruption([first, ctrl_c]) is ctrl_c


def test_a_first_signal_terminates_a_run_unless_its_block_will_and_a_second_kills_it():
    counts = [
        requests.cancellations_for_program_signal(is_first, is_in_main_block)
        for is_first in (True, False)
        for is_in_main_block in (True, False)
    ]
    assert counts == [0, 1, 2, 2]


def test_only_a_second_cancellation_makes_the_caller_impatient():
    made = [events.Stopped(0), events.Cancelled(0), events.Cancelled(1)]
    assert [requests.is_impatient(made[:n]) for n in (2, 3)] == [False, True]
