"""Signal handlers and finalizers run in the middle of our code, and on our own thread."""

import signal

import pytest

from cuprum.unittests.hosts.programs import interruptions as programs
from cuprum.unittests.hosts.second_interpreter import run_program
from cuprum.unittests.support import sizes

# This is ``programs.Collection`` as a string, for the tests of sessions.
COLLECT_ELSEWHERE = """
    import gc
    gc.disable()
    chatter = detach(shell("for n in $(seq 900); do echo; sleep .05; done"))
    bystander = detach(["cat"], stdin=PIPE)
    main, finalized = threading.get_ident(), threading.Lock()
    finalized.acquire()

    def collect_elsewhere():
        bystander.request_sync("all that was started has settled", timeout=GENEROUS)
        gc.set_threshold(1)
        gc.enable()
        finalized.acquire()
        gc.set_threshold(700)

    def others_are_unharmed():
        assert bystander.request_sync("still here", timeout=GENEROUS) == "still here"
        assert chatter.stop_sync().outcome is Outcome.STOPPED
        assert timed_out(run_sync, "echo up; sleep 30").stdout == "up\\n"
"""


def test_a_block_that_is_collected_on_our_own_thread_stops_its_process():
    assert run_program(programs.collect_a_block) == ["True"]


def test_a_finalizer_on_our_own_thread_can_run_a_command():
    assert run_program(programs.run_in_a_finalizer) == ["True", "released"]


@sizes("signals", 50, 300)
def test_a_signal_handler_can_run_a_command_in_the_middle_of_another(way, signals):
    assert run_program(programs.run_in_a_signal_handler, way, signals) == ["inner", "False"]


@pytest.mark.parametrize("kind", ["TimeoutError", "KeyboardInterrupt"])
@sizes("signals", 60, 300)
def test_what_a_signal_handler_raises_comes_out_and_leaves_nothing(way, kind, signals, tmp_path):
    assert run_program(programs.raise_at_random, way, kind, tmp_path, signals) == ["True"]


@pytest.mark.parametrize("during", ["a run", "a sleep"])
def test_a_ctrl_c_that_was_handled_does_not_change_a_later_stop_signal(during):
    words = run_program(programs.cancel_a_run_after_a_handled_ctrl_c, during)
    assert words == [str(-signal.SIGUSR1)]


@pytest.mark.parametrize("grace", [0, 30])
def test_a_child_that_has_not_yet_made_its_group_is_still_stopped(grace):
    """An exception in ``Popen`` can hand us a forked child that has not reached ``setsid``."""
    assert run_program(programs.stop_a_child_that_has_no_group, grace) == ["()", "True"]
