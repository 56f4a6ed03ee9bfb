"""Signal handlers and finalizers run in the middle of our code, and on our own thread."""

import signal

import pytest

from cuprum.unittests.hosts.programs import interruptions as programs
from cuprum.unittests.hosts.second_interpreter import run_function
from cuprum.unittests.support import sizes

pytestmark = pytest.mark.each_loop

# This is ``programs.Collection`` as a string, for the tests of sessions.


def test_a_block_that_is_collected_on_our_own_thread_stops_its_process():
    assert run_function(programs.collect_a_block) == ["True"]


def test_a_finalizer_on_our_own_thread_can_run_a_command():
    assert run_function(programs.run_in_a_finalizer) == ["True", "released"]


@sizes("signals", 50, 300)
def test_a_signal_handler_can_run_a_command_in_the_middle_of_another(way, signals):
    assert run_function(programs.run_in_a_signal_handler, way, signals) == ["inner", "False"]


@pytest.mark.parametrize("kind", ["TimeoutError", "KeyboardInterrupt"])
@sizes("signals", 60, 300)
def test_what_a_signal_handler_raises_comes_out_and_leaves_nothing(way, kind, signals, tmp_path):
    assert run_function(programs.raise_at_random, way, kind, tmp_path, signals) == ["True"]


@pytest.mark.parametrize("during", ["a run", "a sleep"])
def test_a_ctrl_c_that_was_handled_does_not_change_a_later_stop_signal(during):
    words = run_function(programs.cancel_a_run_after_a_handled_ctrl_c, during)
    assert words == [str(-signal.SIGUSR1)]


@pytest.mark.parametrize("grace", [0, 30])
def test_a_child_that_has_not_yet_made_its_group_is_still_stopped(grace):
    """An exception in ``Popen`` can hand us a forked child that has not reached ``setsid``."""
    assert run_function(programs.stop_a_child_that_has_no_group, grace) == ["()", "True"]
