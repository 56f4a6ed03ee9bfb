"""A budget's pause meets a signal handler or a fork, at each line in turn."""

import contextlib
import itertools
import sys

import pytest

from cuprum import budget
from cuprum.unittests.hosts.second_interpreter import in_host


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
    code = """
        import queue
        from cuprum import budget
        reached, go_on = queue.SimpleQueue(), queue.SimpleQueue()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith("budget.py"):
                return None
            if event == "line":
                reached.put(True)
                go_on.get()
            return trace

        def pause_line_by_line():
            sys.settrace(trace)
            with clock.paused():
                pass
            reached.put(False)

        def is_running():
            before = clock.remaining
            time.sleep(0.002)
            return clock.remaining < before

        endings = []
        with budget(600) as clock:
            threading.Thread(target=pause_line_by_line, daemon=True).start()
            while not any(endings) and reached.get():
                if (child := os.fork()) == 0:
                    signal.alarm(10)
                    with clock.paused():
                        stopped = not is_running()
                    os._exit(0 if stopped and is_running() else 1)
                endings.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                go_on.put(None)
        print(*set(endings), len(endings) > 10)
    """
    assert in_host(code) == ["0", "True"]


def test_a_forked_child_stays_in_the_pause_that_it_was_forked_in():
    code = """
        from cuprum import budget
        with budget(600) as clock, clock.paused():
            before = clock.remaining
            if (child := os.fork()) == 0:
                time.sleep(0.002)
                os._exit(0 if clock.remaining == before else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert in_host(code) == ["0"]
