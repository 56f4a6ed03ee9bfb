"""The checks that a sound library never trips have to be shown to work."""

import os
import signal

import pytest

from cuprum.events import Finished, Signalled
from cuprum.unittests.stress.alarms import LostPipes
from cuprum.unittests.stress.promises import Baseline, Broken, results_in
from cuprum.unittests.support import linux_only

pytestmark = linux_only


def story(*numbers):
    sent = [Signalled("run", 0, 0, 123, number) for number in numbers]
    return [*sent, Finished("run", 0, "result")]


def test_one_stop_and_one_kill_pass():
    assert results_in(story(signal.SIGTERM, signal.SIGCONT, signal.SIGKILL)) == ["result"]


@pytest.mark.parametrize(
    "events",
    [
        story(signal.SIGTERM, signal.SIGINT),
        story(signal.SIGKILL, signal.SIGKILL),
        story(signal.SIGTERM)[:-1],
        story(signal.SIGTERM)[::-1],
        story() * 2,
    ],
)
def test_a_second_signal_or_a_misplaced_end_is_caught(events):
    with pytest.raises(Broken):
        results_in(events)


def test_a_pipe_that_popen_did_not_lose_is_a_leak():
    baseline = Baseline()
    ends = os.pipe()
    try:
        with pytest.raises(Broken, match=f"descriptor {ends[0]} "):
            baseline.require_back(0, excuse=LostPipes().without)
    finally:
        for end in ends:
            os.close(end)
