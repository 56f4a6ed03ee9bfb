"""The host forks, or we do for a pseudo-terminal, while other things are going on."""

import sys

import pytest

from cuprum.unittests.hosts.programs import before_import
from cuprum.unittests.hosts.programs import forks as programs
from cuprum.unittests.hosts.second_interpreter import own_pid_namespace, permitted, run_function
from cuprum.unittests.support import linux_only, sizes, started


@sizes("rounds", 3, 10)
def test_ptys_that_start_together_after_a_rest_never_hang(way, rounds):
    spin = [sys.executable, "-S", "-c", "import signal\nsignal.alarm(60)\nwhile True: pass"]
    with started(spin), started(spin):
        assert run_function(programs.start_six_ptys_together, way, rounds) == ["True"] * 6 * rounds


@linux_only
def test_a_child_that_asked_to_die_with_its_parent_lives_through_a_fork(way):
    wrapper = permitted("setpriv", "--pdeathsig", "KILL")
    assert run_function(programs.fork_during_a_run, way, wrapper) == ["up", "lived"]


@pytest.mark.parametrize("earlier_run", ["ended", "live"])
def test_a_child_forked_from_c_with_no_hooks_can_run_commands(way, earlier_run):
    assert run_function(programs.fork_from_c, way, earlier_run) == ["3", "False", "parent"]


@linux_only
def test_a_run_between_a_ptys_fork_and_its_exec_leaves_the_program_no_thread_and_no_child():
    # This hook stands in for a signal handler, which Python 3.13 and later may run even earlier.
    early = before_import.hook_forks_ahead_of_cuprum
    words = run_function(programs.run_between_a_ptys_fork_and_its_exec, before_import=early)
    assert words[:3] == ["nested", "1", "threads"] and "No child processes" in " ".join(words)


def test_an_interrupted_spawn_that_never_reaches_its_exec_is_killed():
    assert run_function(programs.interrupt_a_spawn_before_its_exec)[-1] == "-9"


@linux_only
@pytest.mark.permissions
def test_a_forked_child_that_has_its_parents_pid_in_a_new_namespace_can_run_commands():
    words = run_function(programs.fork_into_a_new_pid_namespace, under=own_pid_namespace())
    assert words == ["1", "inside", "1", "0"]


@pytest.mark.parametrize("reaches_exec_after", [0, 0.02])
def test_a_child_whose_pid_was_lost_is_found_by_its_mark(reaches_exec_after):
    """A signal that comes during a fork is handled before ``Popen`` has stored the pid."""
    assert run_function(programs.lose_a_childs_pid, reaches_exec_after) == ["True"]
