"""The interpreter dies, with no warning and no set-up."""

import os
import signal

import psutil
import pytest

from cuprum.unittests.hosts.dying_host import HOSTS, all_die, hosting, watcher_of
from cuprum.unittests.hosts.programs import watcher as programs
from cuprum.unittests.hosts.second_interpreter import run_function
from cuprum.unittests.support import alive, eventually, kill_own, written


@pytest.mark.parametrize(
    ("kind", "death"), [("usual", signal.SIGTERM), *((kind, signal.SIGKILL) for kind in HOSTS)]
)
def test_the_tree_gets_its_signal_once_then_its_grace_and_leaves_no_file(tmp_path, kind, death):
    with hosting(tmp_path, programs.write_a_file_as, kind) as (host, pids):
        assert all(map(alive, pids)) and len(os.listdir(tmp_path)) == 2
        host.send_signal(death)
        all_die(pids)
    assert written(tmp_path / "signals") == ["TERM"]
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


def test_a_run_in_a_daemon_thread_ends_with_the_interpreter(tmp_path, way):
    with hosting(tmp_path, programs.run_in_a_daemon_thread_until_stdin_ends, way) as (host, pids):
        host.stdin.close()
        assert host.wait() == 0
        all_die(pids)
    assert written(tmp_path / "signals") == ["HUP"]
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


def test_a_tree_that_was_already_stopping_gets_no_second_signal(tmp_path):
    with hosting(tmp_path, programs.stop_when_stdin_ends) as (host, pids):
        host.stdin.close()
        eventually(lambda: written(tmp_path / "signals"))
        host.kill()
        all_die(pids)
    assert written(tmp_path / "signals") == ["TERM"]


def test_it_holds_none_of_the_hosts_streams_and_ends_by_itself(tmp_path):
    with hosting(tmp_path, programs.run_with_an_inheritable_copy_of_stdout) as (host, pids):
        watcher = watcher_of(host)
        host.kill()
        assert host.stdout.read() == "" and alive(watcher.pid)
        eventually(lambda: written(tmp_path / "signals"))
        for pid in (pids[0], pids[2]):
            kill_own(pid)
        all_die([*pids, watcher.pid])


def test_it_spares_what_was_kept_and_what_is_named(tmp_path):
    os.symlink("/bin/sleep", tmp_path / "shared-daemon")
    script = "setsid ./shared-daemon 30 & echo $$ $1 $! >pids; exec sleep 30"
    program = programs.keep_one_job_and_spare_another
    with hosting(tmp_path, program, script=script) as (host, (stage, *spared)):
        eventually(lambda: psutil.Process(int(spared[1])).name() == "shared-daemon")
        watcher = watcher_of(host)
        host.kill()
        all_die([stage, watcher.pid])
    assert all(map(alive, spared))
    for pid in spared:
        kill_own(pid)


@pytest.mark.parametrize("kind", ["usual", "portable"])
def test_it_is_replaced_if_something_kills_it(tmp_path, kind):
    with hosting(tmp_path, programs.run_as, kind) as (host, pids):
        first = watcher_of(host)
        first.kill()
        eventually(lambda: watcher_of(host) not in (None, first))
        host.kill()
        all_die(pids)


def test_a_forked_child_does_not_keep_it_waiting(tmp_path):
    with hosting(tmp_path, programs.fork_a_child_that_stays) as (host, pids):
        forked = host.stdout.readline()
        host.kill()
        all_die(pids)
        assert alive(forked)


def test_a_file_that_awaits_its_commit_is_removed_too(tmp_path):
    with hosting(tmp_path, programs.die_before_a_commit, script="echo $$ >pids") as (host, _):
        assert host.wait() == -signal.SIGKILL
        eventually(lambda: os.listdir(tmp_path) == ["pids"])


def test_a_child_whose_spawn_had_not_returned_is_found_by_its_mark(tmp_path):
    with hosting(tmp_path, programs.stall_in_a_spawn) as (host, pids):
        host.kill()
        all_die(pids)


def test_a_pipeline_has_not_ended_while_its_last_spawn_has_not_returned(tmp_path):
    with hosting(tmp_path, programs.stall_in_a_pipelines_last_spawn) as (host, pids):
        assert host.stdout.readline()
        host.kill()
        all_die(pids)


def test_runs_go_on_where_no_watcher_can_start():
    assert run_function(programs.refuse_to_start_a_watcher) == ["ran", "False"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_host_that_gives_up_root_does_not_go_on_with_roots_watcher():
    assert run_function(programs.give_up_root_between_two_runs) == [
        "False",
        "False",
        "True",
        "True",
    ]
