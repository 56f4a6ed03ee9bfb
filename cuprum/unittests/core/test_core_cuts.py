"""What the end of a block asks for, and which cuts are errors. Times are in milliseconds."""

import pytest

from cuprum._core import events, requests
from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.cuts import Cut, Taker, cut_of_run, drops_unasked, unasked_cut
from cuprum._core.requests import InputProgress
from cuprum._core.state import StopReason
from cuprum.unittests.core.test_core_examples import Run

AS_A_SERVER = events.Stopped(7, StopReason.END_OF_BLOCK)


@pytest.mark.parametrize(
    ("input", "is_read_as_file", "expected"),
    [
        ("CLOSED", False, None),
        ("GIVEN", True, events.WindDown(7, StopReason.OUT_OF_GRACE)),
        ("NONE", True, events.WindDown(7, StopReason.END_OF_BLOCK)),
        ("NONE", False, AS_A_SERVER),
        ("OPEN", True, AS_A_SERVER),
    ],
)
def test_what_the_end_of_a_block_asks_for(input, is_read_as_file, expected):
    assert repr(requests.for_end_of_block(7, InputProgress[input], is_read_as_file)) == repr(
        expected
    )


def test_a_file_that_leaves_much_unread_has_had_enough():
    asked = [requests.for_unread_file(7, READ_AHEAD + more) for more in (0, 1)]
    assert asked == [None, AS_A_SERVER]


@pytest.mark.parametrize(
    ("reason", "refused_to", "fails_an_atomic_file"),
    [
        ("STOP_CALLED", "FILE", False),
        ("EXCEPTION", "LATE_ITERATOR FILE", False),
        ("END_OF_BLOCK", "LATE_ITERATOR FILE", True),
        ("OUT_OF_GRACE", "CALLER ITERATOR LATE_ITERATOR FILE", True),
        ("INPUT_ABANDONED", "CALLER ITERATOR LATE_ITERATOR FILE", True),
    ],
)
def test_who_is_refused_a_stopped_runs_work(reason, refused_to, fails_an_atomic_file):
    run = Run(outputs=1, atomic_outputs=(0,))
    run(events.Stopped, 1, StopReason[reason])
    refused = [taker.name for taker in Taker if unasked_cut(run.state, taker) is Cut.PROCESS]
    assert (refused, bool(cut_of_run(run.state))) == (refused_to.split(), fails_an_atomic_file)


def test_a_cancelled_caller_has_its_exception_and_a_reader_gets_an_error():
    run = Run(outputs=1, atomic_outputs=(0,))
    run(events.Cancelled, 1)
    assert (cut_of_run(run.state), unasked_cut(run.state, Taker.ITERATOR)) == (None, Cut.PROCESS)


def test_only_keep_asks_for_unread_bytes_to_be_dropped():
    cases = [(4, 5, False), (5, 5, False), (4, 5, True)]
    assert [drops_unasked(*case) for case in cases] == [True, False, False]


def test_a_planned_stop_is_void_once_the_stages_have_ended_by_themselves():
    run = Run(outputs=1, chose_leftovers=False)
    run(events.WindDown, 1, StopReason.END_OF_BLOCK)
    run.exit(2)
    run.tick()
    run(events.OutputEnded, 502, 0, False)
    assert unasked_cut(run.state, Taker.ITERATOR, [0]) is Cut.PIPE
