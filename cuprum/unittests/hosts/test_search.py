"""Telling a run's processes from strangers, on a host that makes it hard."""

import os
import subprocess
import time
from contextlib import ExitStack
from importlib.util import find_spec

import psutil
import pytest

import cuprum
from cuprum._system import processes
from cuprum._system.posix.spawn import Spawn
from cuprum._system.processes import procfs
from cuprum.unittests import portable
from cuprum.unittests.hosts.programs import search as programs
from cuprum.unittests.hosts.second_interpreter import own_pid_namespace, run_function
from cuprum.unittests.limits.helpers import timed_out
from cuprum.unittests.support import (
    GENEROUS,
    SOON,
    alive,
    eventually,
    kill_own,
    linux_only,
    started,
    written,
)

pytestmark = pytest.mark.permissions


@pytest.mark.skipif(find_spec("time_machine") is None, reason="needs time-machine")
def test_a_daemon_is_found_when_the_clock_has_been_moved_ahead(way):
    assert run_function(programs.time_out_with_the_clock_moved_ahead, way) == ["True"]


@linux_only
def test_a_daemon_is_found_when_proc_shows_only_processes(way):
    mount = 'mount -t proc -o subset=pid proc /proc && "$@"'
    under = own_pid_namespace("sh", "-c", mount + "; exit $?", "sh")
    words = run_function(programs.time_out_where_proc_shows_only_processes, way, under=under)
    assert words == ["True"]


def time_out_with_a_daemon(run, when_up):
    """The error, and whether the daemon outlived it."""
    script = cuprum.shell("(setsid sh -c 'echo $$; exec sleep 30' &); sleep 30")
    for timeout in (SOON, 4, GENEROUS):
        with pytest.raises(cuprum.TimeoutExpired) as caught:
            run(script, timeout=timeout, on_line=lambda _: when_up())
        if daemon := caught.value.stdout:
            break
    if survived := alive(daemon):
        kill_own(daemon)
    return caught.value, survived


@pytest.mark.parametrize("failure", [SystemError, OSError])
def test_psutil_raises_something_unexpected_for_a_stranger(run, failure, monkeypatch):
    strangers = {}

    def environ(process, real=psutil.Process.environ):
        if process.pid in strangers:
            raise failure("unexpected")
        return real(process)

    def start_a_stranger():
        stranger = stack.enter_context(started(["sleep", "30"], stdin=subprocess.DEVNULL))
        strangers[stranger.pid] = stranger

    portable.switch_off(monkeypatch)
    with ExitStack() as stack, monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "environ", environ)
        error, survived = time_out_with_a_daemon(run, start_a_stranger)
        assert [stranger.poll() for stranger in strangers.values()] == [None]
    assert not survived or ("could not search" in str(error) and error.result.search_failed)


def test_a_search_that_cannot_be_made_is_admitted(run, monkeypatch):
    def pids():
        raise SystemError("unexpected")

    portable.switch_off(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "pids", pids)
        error, _ = time_out_with_a_daemon(run, lambda: None)
    assert "could not search" in str(error) and error.result.search_failed


def test_a_search_that_was_made_is_not_said_to_have_failed(run):
    error, survived = time_out_with_a_daemon(run, lambda: None)
    assert not (survived or "could not search" in str(error) or error.result.search_failed)


@linux_only
@pytest.mark.parametrize("role", ["pid 1", "subreaper"])
def test_a_host_that_adopts_orphans_is_left_no_zombie(way, role):
    under = own_pid_namespace() if role == "pid 1" else ()
    words = run_function(programs.time_out_as_the_adopter_of_orphans, way, under=under)
    assert words == ["7", "False"]


STRANGERS = {"a session leader": "cat; exit", "the orphan of one": "exec 3<&0; cat <&3 &"}


@linux_only
@pytest.mark.parametrize("stranger", STRANGERS)
def test_a_stranger_that_is_given_a_stages_pid_gets_no_signal(way, stranger):
    # The shell stays as pid 1, and shows whether the next pid can be chosen.
    first = 'echo 100 >/proc/sys/kernel/ns_last_pid && "$@"; exit $?'
    under = own_pid_namespace("sh", "-c", first, "sh")
    program = programs.give_a_stages_pid_to_a_stranger
    assert run_function(program, way, STRANGERS[stranger], under=under) == ["unharmed"]


@linux_only
def test_an_unmarked_job_in_its_own_group_is_found_though_its_stage_ends_at_once(
    run, monkeypatch, tmp_path
):
    """Its start time cannot tell it from a stranger who got the stage's pid in the same tick."""
    monkeypatch.setattr(processes.machine, "resolution", GENEROUS)
    script = "set -m; mkfifo $1; env -i sh -c ': >$0; exec sleep 30' $1 >&- 2>&- & : <$1; echo $!"
    job = run(["bash", "-c", script, "bash", "up"], cwd=tmp_path, leftovers="all").stdout
    if survived := alive(job):
        kill_own(job)
    assert not survived


@linux_only
def test_a_daemon_that_is_given_the_pid_of_an_old_stranger_is_found(way):
    """Searches remember which processes are too old to be ours, and pids wrap round."""
    first = 'echo 100 >/proc/sys/kernel/ns_last_pid && "$@"; exit $?'
    under = own_pid_namespace("sh", "-c", first, "sh")
    words = run_function(programs.give_an_old_strangers_pid_to_a_daemon, way, under=under)
    assert words == ["True", "False"]


def test_a_process_that_hides_its_environment_is_found_by_its_session_or_parent(run, monkeypatch):
    """As macOS has it for Apple's own programs, such as sh and sleep."""
    portable.switch_off(monkeypatch)
    script = cuprum.shell("(sleep 30 & echo $!); setsid sleep 30 & echo $!; wait")
    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "environ", lambda process: {})
        pids = timed_out(run, script, lambda result: len(result.stdout.split()) == 2).stdout.split()
    assert len(pids) == 2 and not any(map(alive, pids))


@linux_only
@pytest.mark.parametrize("looks_in_exec", [0, 20])
def test_the_mark_of_a_process_that_is_caught_in_exec_is_read(looks_in_exec, monkeypatch):
    """With none, its exec has ended between our read of its environment and that of its state."""

    def status(directory):
        fields = [b"0"] * 50
        fields[0], fields[23] = (b"R", b"0") if in_exec.pop() else (b"S", b"4096")
        return "sleep", fields

    in_exec = [False] + [True] * looks_in_exec
    monkeypatch.setattr(procfs, "read_stat", status)
    monkeypatch.setattr(procfs, "read", lambda path: b"" if in_exec else b"CUPRUM_RUNS=a b\0")
    assert procfs.ProcTable().marks(1) == ["a", "b"]


@linux_only
def test_a_daemon_of_a_spawn_that_returned_after_the_run_gave_up_is_killed(monkeypatch, tmp_path):
    def slow_start(self, *ends, real=Spawn.start):
        real(self, *ends)
        eventually(lambda: written(path))
        time.sleep(0.5)

    path = tmp_path / "pid"
    monkeypatch.setattr(Spawn, "start", slow_start)
    script = cuprum.shell("""setsid sh -c 'echo $$ > "$0"; exec sleep 50' "$1" &""", path)
    with pytest.raises(cuprum.TimeoutExpired):
        cuprum.run_sync(script | cuprum.cmd("cat"), timeout=0.2, grace=0, drain=0)
    eventually(lambda: not alive(path.read_text()))


@linux_only
@pytest.mark.parametrize(("flags", "hides"), [(b"0", True), (b"4", False)])
def test_a_process_that_refuses_us_only_as_it_exits_hides_nothing(flags, hides, monkeypatch):
    def open_file(path):
        raise PermissionError

    monkeypatch.setattr(procfs, "open_file", open_file)
    monkeypatch.setattr(procfs, "read_stat", lambda directory: ("sleep", [b"R"] * 6 + [flags]))
    assert procfs.ProcTable().hides_marks(os.getpid()) is hides


@linux_only
def test_a_service_in_another_control_group_is_no_orphan_of_ours(monkeypatch):
    def read(path, real=procfs.read):
        return b"0::/other.service\n" if path == f"/proc/{child.pid}/cgroup" else real(path)

    with started(["sleep", "30"]) as child:
        assert procfs.ProcTable().could_descend_from_us(child.pid)
        monkeypatch.setattr(procfs, "read", read)
        assert not procfs.ProcTable().could_descend_from_us(child.pid)
