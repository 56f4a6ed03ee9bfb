"""The checks that a sound library never trips have to be shown to work."""

import os
import signal
import subprocess

import pytest

from cuprum.events import Finished, Signalled
from cuprum.unittests.stress.promises import Baseline, Broken, require_no_process, results_in
from cuprum.unittests.support import alive, eventually, linux_only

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


def test_only_an_interrupted_run_may_lack_its_end():
    assert results_in(story(signal.SIGTERM)[:-1], interrupted=True) == []
    with pytest.raises(Broken):
        results_in(story() * 2, interrupted=True)


def test_only_an_interruption_excuses_a_descriptor():
    baseline = Baseline()
    with open(os.devnull) as file:
        with pytest.raises(Broken, match=f"descriptor {file.fileno()} "):
            baseline.require_back(0)
        baseline.require_back(0, interrupted=True)


def test_an_interruption_excuses_a_zombie_but_no_live_process():
    baseline = Baseline()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        with pytest.raises(Broken, match="cat"):
            require_no_process([child.pid], zombies_too=False)
        with pytest.raises(Broken, match="cat"):
            baseline.require_back(0, interrupted=True)
        child.stdin.close()
        eventually(lambda: not alive(child.pid))
        require_no_process([child.pid], zombies_too=False)
        with pytest.raises(Broken, match="zombie"):
            require_no_process([child.pid], zombies_too=True)
