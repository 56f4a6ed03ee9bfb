"""A budget's pause meets a signal handler or a fork, at each line in turn."""

import contextlib
import itertools
import sys

import pytest

from cuprum import budget
from cuprum.unittests.support import run_program


def pause_with_interruption(clock, step, interruption, error=None):
    """Whether the pause had as many lines as ``step``, and so was interrupted."""
    steps = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith("budget.py"):
            return None
        if event == "line" and next(steps) == step:
            interruption()
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt, EOFError), clock.paused():
            if error:
                raise error
    finally:
        sys.settrace(earlier)
    return next(steps) > step


@pytest.mark.parametrize("error", [None, EOFError])
def test_an_interrupted_pause_leaves_no_clock_stopped(cuprum_world, error):
    def ctrl_c():
        raise KeyboardInterrupt

    for step in itertools.count():
        with budget(100) as outer, budget(60) as inner:
            if not pause_with_interruption(inner, step, ctrl_c, error):
                break
            cuprum_world.advance(10)
            assert (outer.remaining, inner.remaining) == (90, 50), step
    assert step > 10


def test_a_handlers_own_pause_is_not_lost(cuprum_world):
    def approve():
        with clock.paused():
            cuprum_world.advance(30)

    for step in itertools.count():
        with budget(60) as clock:
            if not pause_with_interruption(clock, step, approve):
                break
            cuprum_world.advance(10)
            assert clock.remaining == 50, step
    assert step > 10


def test_a_forked_child_is_not_held_up_by_another_threads_pause():
    assert run_program("options/fork_beside_a_pause") == ["0", "True"]


def test_a_forked_child_stays_in_the_pause_that_it_was_forked_in():
    assert run_program("options/fork_in_a_pause") == ["0"]
