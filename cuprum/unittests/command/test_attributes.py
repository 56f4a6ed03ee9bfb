"""What a child is given beside its arguments: descriptors, a user, groups, a umask and PWD."""

import os

import pytest

from cuprum import cmd, run_sync, shell
from cuprum.testing import Script, simulate


@pytest.fixture
def holding():
    """Makes a descriptor from which some text can be read."""
    opened = []

    def make(text):
        read_end, write_end = os.pipe()
        os.write(write_end, text.encode())
        os.close(write_end)
        opened.append(read_end)
        return read_end

    yield make
    for descriptor in opened:
        os.close(descriptor)


def test_a_passed_descriptor_keeps_its_number_and_stays_ours(every_run, holding):
    number = holding("passphrase")
    assert every_run(["cat", f"/dev/fd/{number}"], pass_fds=[1, number]).stdout == "passphrase"
    assert not os.get_inheritable(number)


def test_a_commands_own_descriptors_replace_the_runs(holding):
    own, shared = holding(""), holding("")
    script = f"cat; for n in {own} {shared}; do test -e /dev/fd/$n && printf $n; done; echo ."
    stages = shell(script, pass_fds=[own]) | shell(script) | shell(script, pass_fds=())
    assert run_sync(stages, pass_fds=[shared]).stdout.split() == [f"{own}.", f"{shared}.", "."]


def test_a_closed_descriptor_is_refused_before_any_stage_starts(run, seen):
    os.close(number := os.dup2(2, 200))
    with pytest.raises(ValueError, match="pass_fds holds 200, which is not an open descriptor"):
        run(cmd("true") | cmd("true", pass_fds=[number]))
    assert seen == []


def test_a_simulated_stage_takes_descriptors(holding):
    with simulate() as world:
        world.on("gpg", script=Script().out("done"))
        assert run_sync(["gpg"], pass_fds=[holding("")]).stdout == "done"
