"""Limits on real trees."""

import pickle
import subprocess
import sys
from datetime import timedelta

import psutil
import pytest

import cuprum
from cuprum import Limits, cmd, run_sync, shell
from cuprum._core import limits as core_limits
from cuprum._system import processes
from cuprum.testing import Script
from cuprum.unittests import portable
from cuprum.unittests.limits.helpers import MB, exceeded, with_proc
from cuprum.unittests.support import alive, bare_program, in_time, python

DAEMONS = 'for n in 1 2 3; do (setsid "$@" & echo $!); done; sleep 30'
PYTHON = (sys.executable, "-S", "-c")


def spin(seconds):
    return f"import time\nwhile time.process_time() < {seconds}: pass"


def test_daemons_share_one_memory_limit(every_run):
    hold = "import time; held = b'x' * 25_000_000; time.sleep(30)"
    error = exceeded(every_run, shell(DAEMONS, *PYTHON, hold), memory=70 * MB)
    assert 70 * MB < error.used < 140 * MB and "over its limit of 70.0 MB" in str(error)
    assert not any(map(alive, error.result.stdout.split()))


def test_daemons_that_have_ended_still_count_for_cpu_time(run):
    one_by_one = 'for n in $(seq 30); do (setsid "$@" &) | cat; done'
    error = exceeded(run, shell(one_by_one, *PYTHON, spin(0.15)), cpu_time=0.4)
    assert 0.4 < error.used <= error.result.usage.cpu_time < 2


def test_daemons_count_as_processes_and_threads_do_not(every_run):
    error = exceeded(every_run, shell(DAEMONS, "sleep", 30), processes=3)
    assert error.used > 3 and not any(map(alive, error.result.stdout.split()))
    threads = "import threading\nfor _ in range(5): threading.Timer(0.05, bool).start()"
    assert every_run(python(threads), limits=Limits(processes=1)).ok


def test_a_child_that_ignores_the_stop_signal_gets_no_grace():
    hog = Script().ignore_stop().use_memory(60 * MB).hang().command()
    with in_time(), pytest.raises(cuprum.LimitExceeded) as caught:
        run_sync(hog, limits=Limits(memory=50 * MB), grace=30)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.limit, copy.used, copy.result) == (
        "memory",
        caught.value.used,
        caught.value.result,
    )
    assert "and was killed\n  running | " in str(copy) and "ignored" not in str(copy)


def test_cpu_time_is_checked_at_the_exit_if_no_sample_caught_it(monkeypatch):
    monkeypatch.setattr(core_limits, "_on_grid", lambda now, gap: now + 10**12)
    error = exceeded(run_sync, python(spin(0.1)), cpu_time=0.05)
    assert error.result.returncode == 0 and error.used >= 0.1 and "killed" not in str(error)


def test_short_children_are_not_counted_twice():
    build = shell('for n in 1 2 3 4 5 6; do "$@"; done; times', *PYTHON, spin(0.06))
    result = run_sync(build, limits=Limits(cpu_time=timedelta(seconds=20)))
    told = sum(float(word[2:-1]) for word in result.stdout.split())
    assert result.usage.cpu_time == pytest.approx(told, abs=0.045)


@with_proc
def test_shared_pages_count_once_until_they_are_copied():
    reading = bare_program("limits/share_pages", "read", 0.2)
    assert run_sync(reading, limits=Limits(memory=100 * MB)).ok
    exceeded(run_sync, bare_program("limits/share_pages", "write", 30), memory=100 * MB)


@with_proc
def test_a_child_between_vfork_and_exec_does_not_double_the_memory(tmp_path):
    slow_spawn = bare_program("limits/slow_spawn", tmp_path / "fifo")
    assert run_sync(slow_spawn, limits=Limits(memory=100 * MB)).ok


def test_strangers_do_not_count():
    with cuprum.start(["cat"], stdin=cuprum.PIPE, limits=Limits(processes=1)) as process:
        subprocess.run("sleep 0.3 | sleep 0.3", shell=True, check=True)
        process.close_stdin()
        assert process.wait_sync().ok


def test_the_stages_of_a_pipeline_share_the_limits():
    exceeded(run_sync, cmd("sleep", 30) | cmd("sleep", 30), processes=1)


# Samples that fail


@pytest.mark.parametrize("options", [{"limits": Limits(processes=9)}, {"idle_timeout": 0.1}])
def test_a_sample_that_fails_ends_no_run_and_is_logged(run, options, monkeypatch, caplog):
    def pids(*_):
        raise OSError("no listing today")

    monkeypatch.setattr(processes.machine, "pids", pids)
    assert run(["sleep", 0.3], **options).ok
    assert "no listing today" in caplog.text


def test_io_counters_that_raise_as_under_gvisor_leave_the_cpu_time(monkeypatch, caplog):
    def io_counters(process):
        raise ValueError("'rchar' field was not found")

    portable.switch_off(monkeypatch)
    monkeypatch.setattr(psutil.Process, "io_counters", io_counters, raising=False)
    assert run_sync(Script().work(1).command(), idle_timeout=0.6).ok
    with in_time(), pytest.raises(cuprum.TimeoutExpired):
        run_sync(["sleep", 30], idle_timeout=0.1)
    assert "rchar" not in caplog.text


def test_a_build_of_short_programs_is_not_idle_where_reaped_time_is_not_counted(monkeypatch):
    portable.switch_off(monkeypatch)
    # Each uses less than a twentieth of the window, so no one of them looks busy.
    assert run_sync(bare_program("limits/short_programs"), idle_timeout=1).ok
    with in_time(), pytest.raises(cuprum.TimeoutExpired):
        run_sync(shell("sleep 30; true"), idle_timeout=0.1)


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        ({"memory": "512M"}, TypeError),
        ({"memory": 0}, ValueError),
        ({"processes": True}, TypeError),
        ({"processes": -1}, ValueError),
        ({"cpu_time": "1s"}, TypeError),
        ({"cpu_time": 0}, ValueError),
        ({"cpu_time": -1}, ValueError),
        ({"cpu_time": float("nan")}, ValueError),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused_by_name(given, kind):
    with pytest.raises(kind, match=next(iter(given))):
        Limits(**given)


def test_limits_are_no_dict():
    with pytest.raises(TypeError, match=r"limits must be Limits\(...\), not dict"):
        run_sync(["true"], limits={"memory": 1})
