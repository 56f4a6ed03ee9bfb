"""``cuprum.subprocess.Popen`` reaches descendants, and is otherwise the standard class."""

import asyncio
import inspect
import os
import pickle
import signal
import subprocess as standard
import sys
from contextlib import contextmanager
from subprocess import PIPE

import pytest

import cuprum
from cuprum.subprocess import Popen
from cuprum.testing import simulate
from cuprum.unittests import portable
from cuprum.unittests.standard.test_dropin import each_grouping
from cuprum.unittests.support import (
    GENEROUS,
    alive,
    eventually,
    is_suspended,
    kill_own,
    run_program,
    thread_count,
    written,
)

each_way = pytest.mark.parametrize(("way", "code"), [("kill", -9), ("terminate", -15)])


@contextmanager
def script(text, **options):
    with Popen(text, shell=True, stdout=PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def gone(*pids):
    return eventually(lambda: not any(map(alive, pids)))


def is_untouched(pid):
    """A signal takes a moment to act, so this waits for a later one that cannot overtake it."""
    os.kill(int(pid), signal.SIGSTOP)
    eventually(lambda: not alive(pid) or is_suspended(pid))
    survived = alive(pid)
    kill_own(pid)
    return survived


def test_it_is_the_standard_class_to_look_at():
    assert issubclass(Popen, standard.Popen) and pickle.loads(pickle.dumps(Popen)) is Popen
    assert inspect.signature(Popen) == inspect.signature(standard.Popen)
    assert Popen[bytes].__origin__ is Popen

    class Derived(Popen):
        pass

    with standard.Popen(["true"]) as other:
        assert isinstance(other, Popen) and not isinstance(other, Derived)


@each_grouping
@each_way
def test_the_whole_tree_is_reached(grouping, way, code):
    jobs = "sleep 30 & echo $!; env -i sleep 30 & echo $!; (setsid sleep 30 & echo $!); wait"
    with script(jobs, **grouping) as process:
        pids = [process.stdout.readline() for _ in range(3)]
        with pytest.raises(standard.TimeoutExpired):
            process.communicate(timeout=0.01)
        getattr(process, way)()
        process.communicate(timeout=GENEROUS)
        assert process.returncode == code and gone(*pids)


@pytest.mark.parametrize("env", [{}, {"A": "b"}, {b"CUPRUM_RUNS": b"stale"}, os.environb])
def test_an_orphan_is_found_whatever_the_environment(env):
    with script("(sleep 30 & echo $!); exec sleep 30", env=env) as process:
        job = process.stdout.readline()
        process.kill()
        assert gone(job)


def test_it_works_without_linuxs_features(monkeypatch):
    portable.switch_off(monkeypatch)
    with script("(sleep 30 & echo $!); exec sleep 30") as process:
        job = process.stdout.readline()
        process.terminate()
        assert gone(job)


def test_an_unmarked_orphan_is_found_in_the_childs_own_session():
    text = "(env -i sh -c 'echo $$; exec sleep 30' &); echo $$; exec sleep 30"
    with script(text, start_new_session=True) as process:
        pids = process.stdout.readline(), process.stdout.readline()
        process.kill()
        assert gone(*pids)


def test_kill_finds_what_terminate_has_orphaned():
    text = """env -i sh -c 'trap "" TERM; echo $$; exec sleep 30' & wait"""
    with script(text) as process:
        job = process.stdout.readline()
        process.terminate()
        assert process.wait() == -15 and alive(job) and not is_suspended(job)
        process.kill()
        assert gone(job)


@each_way
def test_a_tree_that_keeps_forking_is_reached(way, code):
    with script("echo up; for i in $(seq 150); do sleep 30 & done; wait") as process:
        process.stdout.readline()
        getattr(process, way)()
        process.communicate(timeout=GENEROUS)
        assert process.returncode == code


def test_a_handler_can_clean_up_with_commands():
    text = "trap 'sleep 0.2 && echo tidied; exit' TERM; sh -c 'echo up; exec sleep 30' & wait"
    with script(text) as process:
        process.stdout.readline()
        process.terminate()
        assert process.communicate(timeout=GENEROUS)[0] == "tidied\n"


def test_a_job_that_holds_the_pipe_after_a_clean_exit_is_reached():
    with script("sleep 30 & echo $!") as process:
        assert process.wait() == 0
        process.kill()
        assert gone(process.communicate(timeout=GENEROUS)[0]) and process.returncode == 0


def test_a_daemon_is_left_after_a_clean_exit_even_by_a_late_kill():
    with script("sleep 30 >/dev/null & echo $!") as process:
        job = process.stdout.read()
        assert process.wait() == 0
        process.terminate()
    assert is_untouched(job)


def test_a_job_is_reached_after_a_handler_has_exited_with_0():
    job = """sh -c 'trap "" TERM; echo $$; exec sleep 30 >&-' """
    with script(f"trap 'exit 0' TERM; {job} & wait") as process:
        job = process.stdout.readline()
        process.terminate()
        process.communicate(timeout=GENEROUS)
        assert process.returncode == 0
    assert gone(job)


def test_send_signal_and_a_siblings_kill_reach_nothing_else():
    with script("sleep 30 & echo $!; wait") as process, script("exec sleep 30") as sibling:
        job = process.stdout.readline()
        sibling.kill()
        process.send_signal(signal.SIGKILL)
        assert process.wait() == sibling.wait() == -9 and is_untouched(job)


def test_it_shares_our_session_and_needs_no_helper():
    threads = thread_count()
    with script("exec sleep 30") as process:
        assert (os.getsid(process.pid), os.getpgid(process.pid)) == (os.getsid(0), os.getpgrp())
        process.kill()
        assert os.waitpid(process.pid, 0) == (process.pid, 9) and thread_count() <= threads


def test_an_enclosing_run_still_finds_its_processes(tmp_path):
    code = """from cuprum.subprocess import Popen
import os, time
Popen("setsid sleep 30 & echo $! >job", shell=True, env={"PATH": os.environ["PATH"]}).wait()
time.sleep(30)"""
    with cuprum.start([sys.executable, "-c", code], cwd=tmp_path):
        (job,) = eventually(lambda: written(tmp_path / "job"))
    assert not alive(job)


def test_the_simulator_refuses_it():
    with simulate(), pytest.raises(AssertionError, match=r"Popen\(.* cannot be simulated"):
        Popen(["true"], stdout=PIPE)


@each_way
def test_asyncio_gets_the_right_exit_codes(way, code, monkeypatch):
    async def one(text, stop):
        process = await asyncio.create_subprocess_shell(text, stdout=PIPE)
        await process.stdout.readline()
        transport = process._transport.get_extra_info("subprocess")
        assert type(transport) is Popen
        if stop:
            getattr(transport, way)()
        await asyncio.wait_for(process.communicate(), GENEROUS)
        return process.returncode

    async def main():
        stopped = [one("sleep 30 & echo; wait", True) for _ in range(10)]
        return await asyncio.gather(*stopped, *(one(f"exit {n}", False) for n in range(10)))

    monkeypatch.setattr(standard, "Popen", Popen)
    assert asyncio.run(main()) == [code] * 10 + list(range(10))


def test_it_outlives_the_host():
    child, job = run_program("standard/leave_a_popen", "nothing")
    assert alive(child) and is_untouched(job) and gone(child)


def test_a_fork_of_the_host_does_not_reach_it():
    child, job = run_program("standard/leave_a_popen", "fork")
    assert is_untouched(job) and gone(child)


@pytest.mark.parametrize("holder", ["owner", "Popen.owner"])
def test_terminate_works_from_a_finalizer_at_shutdown(holder):
    assert gone(*run_program("standard/leave_a_popen", holder))


def test_terminate_reaches_the_child_even_after_our_modules_are_emptied():
    child, job = run_program("standard/leave_a_popen", "early module")
    assert gone(child)
    kill_own(job)


def test_the_child_gets_its_signal_when_nothing_can_be_searched(monkeypatch):
    with script("exec sleep 30") as process:
        monkeypatch.setattr("cuprum._system.processes.machine.pids", lambda *_: os.listdir("/no"))
        process.terminate()
        assert process.wait(GENEROUS) == -15
