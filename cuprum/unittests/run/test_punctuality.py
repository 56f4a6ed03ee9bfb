"""A time limit is kept to well within a second. Other tests only tell "in time" from "never".

A busy machine can make any one try late, but it cannot make one early. So a test passes at its
first punctual try, and a timer that is always late fails them all.
"""

import time

import pytest

from cuprum import TimeoutExpired, shell

TRIES = 6
SLACK = 0.5
LIMIT, GRACE, DRAIN = 0.2, 0.1, 0.1


def assert_punctual(attempt, due):
    """``attempt`` returns False if the child was too slow to set the scene."""
    took = []
    for _ in range(TRIES):
        began = time.monotonic()
        counts = attempt()
        took.append(round(time.monotonic() - began, 3))
        if counts and took[-1] < due + SLACK:
            assert took[-1] >= due
            return
    pytest.fail(f"it was due after {due:.1f} s, and took {took}")


def timed_out(run, script, **options):
    with pytest.raises(TimeoutExpired) as caught:
        run(shell(script), **{"grace": 10, "drain": 10, **options})
    return caught.value.result


def test_a_timeout(run):
    assert_punctual(
        lambda: timed_out(run, "exec sleep 30", timeout=LIMIT).stages[0].terminated, LIMIT
    )


def test_an_idle_timeout(run):
    def attempt():
        return (
            timed_out(run, "exec sleep 30", idle_timeout=LIMIT, idle_on="output")
            .stages[0]
            .terminated
        )

    assert_punctual(attempt, LIMIT)


def test_the_kill_of_a_child_that_ignores_sigterm(run):
    def attempt():
        script = "trap '' TERM; exec sleep 30"
        return timed_out(run, script, timeout=LIMIT, grace=GRACE).stages[0].killed

    assert_punctual(attempt, LIMIT + GRACE)


def test_a_timeout_while_a_grandchild_holds_the_pipe(run):
    def attempt():
        script = "(trap '' TERM; echo up; exec sleep 30) & wait"
        return timed_out(run, script, timeout=LIMIT, grace=GRACE).stdout == "up\n"

    assert_punctual(attempt, LIMIT + GRACE)


def test_the_drain_while_a_grandchild_holds_the_pipe(run):
    options = {"drain": DRAIN, "grace": 10, "leftovers": "group"}
    assert_punctual(lambda: run(shell("sleep 30 &"), **options).leftovers, DRAIN)
