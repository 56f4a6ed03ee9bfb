"""An exception that comes at an awkward point of the blocking driver still stops the processes."""

import pytest

import cuprum
from cuprum._run import waiting
from cuprum.unittests.support import alive


def interrupt(*args):
    raise KeyboardInterrupt


def test_an_interruption_just_after_steps_that_never_waited_stops_the_run(monkeypatch):
    with cuprum.start(["sleep", 30]) as process:
        monkeypatch.setattr(waiting, "cast", interrupt)
        with pytest.raises(KeyboardInterrupt):
            waiting.drive_to_the_end(process._run, (step for step in ()))
        monkeypatch.undo()
        assert not alive(process.pid)


def test_steps_that_are_interrupted_before_their_first_wait_are_closed(monkeypatch):
    def first_wait_only(*args):
        monkeypatch.undo()
        interrupt()

    steps = (None for _ in range(2))
    with cuprum.start(["sleep", 30]) as process:
        monkeypatch.setattr(waiting, "drive", first_wait_only)
        with pytest.raises(KeyboardInterrupt):
            waiting.drive_to_the_end(process._run, steps)
        assert (alive(process.pid), list(steps)) == (False, [])
