"""The host dies after a deploy has taken its files away, or by turning itself into a daemon."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import cuprum
from cuprum.unittests.hosts.dying_host import all_die, hosting, kill_and_await_the_clean_up
from cuprum.unittests.hosts.programs import before_import
from cuprum.unittests.hosts.programs import watcher_alone as programs
from cuprum.unittests.hosts.second_interpreter import own_pid_namespace, run_function
from cuprum.unittests.in_program import eventually
from cuprum.unittests.support import alive, kill_own, linux_only, written

# It takes a moment over each signal and carries on. One job has a group of its own, and the other
# has no mark.
STUBBORN = """
trap '' TERM HUP; env -i sleep 30 & plain=$!; timeout -s KILL 30 env --ignore-signal sleep 30 &
trap 'sleep .1; echo TERM >>signals' TERM; trap 'sleep .1; echo bye; echo HUP >>signals' HUP
echo $$ $plain $! >pids; for n in $(seq 300); do sleep .1; done
"""


def has_recorded(host, pid):
    """A script can write its pids before its host has told the watcher of it."""
    with suppress(FileNotFoundError):
        files = filter(Path.is_file, Path(f"/proc/{host.pid}/fd").iterdir())
        return any(re.search(rb"live stage \S+ %d " % int(pid), f.read_bytes()) for f in files)


@linux_only
@pytest.mark.parametrize(
    ("program", "signals"),
    [
        (programs.write_a_file_without_python, ["TERM"]),
        (programs.ask_for_sighup_without_python, ["HUP"]),
    ],
)
def test_without_python_the_groups_get_their_signal_grace_and_kill(tmp_path, program, signals):
    with hosting(tmp_path, program, script=STUBBORN) as (host, pids):
        eventually(lambda: has_recorded(host, pids[0]))
        kill_and_await_the_clean_up(host)
        all_die(pids)
    assert written(tmp_path / "signals") == signals
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


@linux_only
def test_without_the_package_a_job_that_outlives_its_stage_is_killed(tmp_path):
    tests = shutil.ignore_patterns("unittests")
    shutil.copytree(Path(cuprum.__file__).parent, tmp_path / "cuprum", ignore=tests)
    script = "sleep .1; (trap '' TERM; echo $$ $(env -i sleep 30 >&2 & echo $!) >pids); sleep 30"
    with hosting(tmp_path, programs.run_from_a_copy_of_the_package, script=script) as (host, pids):
        shutil.rmtree(tmp_path / "cuprum")
        kill_and_await_the_clean_up(host)
        all_die(pids)


@linux_only
def test_without_python_no_input_ends_and_what_was_kept_stays(tmp_path):
    script = "trap '' TERM; read -r line; echo $$ $1 >pids; read -r line; touch committed"
    program = programs.keep_one_job_and_feed_another_without_python
    with hosting(tmp_path, program, script=script) as (host, (stage, kept)):
        kill_and_await_the_clean_up(host)
        all_die([stage])
    assert alive(kept)
    kill_own(kept)
    assert os.listdir(tmp_path) == ["pids"]


@linux_only
@pytest.mark.permissions
def test_without_python_a_group_that_has_passed_to_a_stranger_is_left_alone(tmp_path):
    program = programs.give_a_dead_hosts_group_to_a_stranger
    words = run_function(program, cwd=tmp_path, under=own_pid_namespace())
    assert words == ["True", "None"]


def test_a_host_that_forks_and_exits_at_once_has_its_runs_stopped():
    # The hook has the child wait for its parent's exit, which is the usual order on a busy machine.
    early = before_import.have_forked_children_wait_for_our_exit
    assert run_function(programs.fork_and_exit_at_once, before_import=early) == ["True"]
