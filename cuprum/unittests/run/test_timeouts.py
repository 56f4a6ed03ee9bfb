"""A timeout holds, whatever the child does."""

import asyncio
import ctypes
import errno
import os
import signal
import subprocess
import time

import psutil
import pytest

import cuprum
from cuprum import File, Keep, Outcome, OutputLimitExceeded, TimeoutExpired, cmd, shell
from cuprum.testing import Script, simulate
from cuprum.unittests import portable
from cuprum.unittests.support import SOON, alive, eventually, host_argv, in_time, python


def time_out(run, target, **options):
    with in_time(), pytest.raises(TimeoutExpired) as caught:
        run(target, **{"timeout": SOON, "grace": 0.1, "drain": 10, **options})
    assert caught.value.result.outcome is Outcome.TIMED_OUT
    return caught.value


def test_a_sleeper_is_stopped_and_reaped(every_run):
    error = time_out(every_run, ["sleep", 30], timeout=0.1, grace=20)
    (stage,) = error.result.stages
    assert not psutil.pid_exists(stage.pid)
    assert (stage.returncode, stage.terminated, stage.killed) == (-signal.SIGTERM, True, False)
    assert (error.timeout, error.clock, error.result.late) == (0.1, "timeout", False)
    assert isinstance(error, subprocess.TimeoutExpired) and isinstance(error, TimeoutError)


def test_the_error_carries_partial_output_even_unchecked(run):
    error = time_out(run, shell("echo a; echo b >&2; sleep 30"), check=False)
    assert (error.stdout, error.stderr, error.result.truncated) == ("a\n", "b\n", False)


def test_a_child_that_ignores_the_signal_is_killed_after_grace(every_run):
    error = time_out(every_run, shell("trap '' TERM; sleep 30"))
    assert error.result.returncode == -signal.SIGKILL
    assert error.result.duration >= SOON + 0.1
    assert "ignored SIGTERM and was killed 0.1s later" in str(error)


def test_a_trap_runs_once_and_it_is_still_a_timeout(every_run):
    script = "trap 'echo bye' TERM; sleep 30 & wait; sleep 0.1 & wait; exit 0"
    error = time_out(every_run, shell(script), grace=10)
    assert (error.stdout, error.result.returncode) == ("bye\n", 0)


def test_another_stop_signal(run):
    script = "trap 'echo hup; exit' HUP; sleep 30 & wait"
    assert time_out(run, shell(script), stop_signal=signal.SIGHUP, grace=10).stdout == "hup\n"


DESCENDANTS = {
    "background job": "sleep 30 & echo $!; wait",
    "stubborn job": "(trap '' TERM; exec sleep 30) & echo $!; wait",
    "own session": "setsid sleep 30 & echo $!; wait",
    "double fork": "(setsid sleep 30 >/dev/null 2>&1 & echo $!); sleep 30",
    "stubborn daemon": "(trap '' TERM; setsid sleep 30 >/dev/null 2>&1 & echo $!); sleep 30",
    "own session, no environment": 'env -i "$(command -v setsid)" sleep 30 & echo $!; wait',
    "orphan, no environment": "(trap '' TERM; env -i sleep 30 & echo $!); sleep 30",
}


@pytest.mark.parametrize("script", DESCENDANTS.values(), ids=DESCENDANTS)
def test_descendants_die_too(every_run, script):
    error = time_out(every_run, shell(script), leftovers="keep")
    assert not alive(error.stdout)
    assert error.result.survivors == ()


def test_a_daemon_gets_the_stop_signal_before_the_kill(run):
    daemon = "trap 'echo asked; exit' TERM; sleep 30 & wait"
    error = time_out(run, shell('setsid sh -c "$1" & wait', daemon), grace=10)
    assert error.stdout == "asked\n"


def test_an_inner_runs_daemon_dies_with_the_outer_run():
    inner = "run_sync(shell('(setsid sleep 30 & echo $!); sleep 30'), stdout=INHERIT)"
    with cuprum.start(host_argv(inner)) as process:
        daemon = next(process.lines())
    assert not alive(daemon)


def test_input_that_is_never_read(every_run):
    assert time_out(every_run, ["sleep", 30], input=b"x" * 10_000_000, timeout=0.1).stdout == ""


def test_a_flood_is_ended_at_the_limit(every_run):
    with in_time(), pytest.raises(OutputLimitExceeded, match=r"max_output=1000000.*keep") as caught:
        every_run(["timeout", "--foreground", 30, "yes"], max_output=1_000_000)
    result = caught.value.result
    assert result.stdout_bytes == b"y\n" * 500_000
    assert result.outcome is Outcome.OUTPUT_LIMIT and result.truncated and result.dropped > 0


def test_a_flood_under_keep_times_out(every_run):
    error = time_out(every_run, ["yes"], keep=Keep(head=4, tail=2))
    assert error.stdout == "y\ny\ny\n"
    assert error.result.truncated and error.result.dropped > 1000


def test_a_stopped_child_is_woken_to_act_on_the_signal(every_run):
    error = time_out(every_run, shell("(sleep 30; kill -CONT $$) & kill -STOP $$"), grace=20)
    assert error.result.returncode == -signal.SIGTERM


def test_a_child_that_closes_its_output_and_runs_on(every_run):
    assert time_out(every_run, shell("exec >&- 2>&-; sleep 30")).result.returncode < 0


def test_a_child_that_keeps_forking_leaves_nothing(every_run):
    script = "trap '' TERM; for i in $(seq 1500); do setsid sleep 30 & echo $!; sleep .002; done"
    error = time_out(every_run, shell(script), drain=10)
    assert len(error.stdout.split()) > 2
    assert [pid for pid in error.stdout.split() if alive(pid)] == []


def test_with_no_time_at_all_to_clean_up_the_tree_still_dies(run):
    script = "(trap '' TERM; setsid sleep 30 & echo $!); trap '' TERM; sleep 30"
    error = time_out(run, shell(script), grace=0, drain=0)
    eventually(lambda: not alive(error.stdout))
    eventually(lambda: not psutil.pid_exists(error.result.stages[0].pid))


@pytest.mark.parametrize("option", ["timeout", "idle_timeout"])
@pytest.mark.parametrize("duration", [0, -1, float("-inf")])
def test_an_expired_limit_spawns_nothing(run, tmp_path, option, duration):
    (output := tmp_path / "out").write_text("kept")
    with pytest.raises(TimeoutExpired, match="nothing was started") as caught:
        run(["true"], stdout=output, **{option: duration})
    assert (caught.value.result.stages[0].pid, output.read_text()) == (None, "kept")


@pytest.mark.asyncio
async def test_deadlines_are_kept_while_the_event_loop_is_blocked(tmp_path):
    slow = asyncio.create_task(cuprum.run(shell("echo $$ >pid; sleep 30", cwd=tmp_path), timeout=1))
    quick = asyncio.create_task(cuprum.run(["echo", "in time"], timeout=1))
    await asyncio.sleep(0)
    pid = eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    eventually(lambda: not alive(pid))  # This blocks the loop across both deadlines.
    time.sleep(0.05)
    assert (await quick).ok and not (await quick).late
    with pytest.raises(TimeoutExpired):
        await slow


@pytest.mark.parametrize(("code", "outcome"), [(0, Outcome.TIMED_OUT), (3, Outcome.FAILED)])
def test_an_overrun_while_the_gil_is_held_is_late(run, tmp_path, code, outcome):
    (archive := tmp_path / "archive").write_text("good")

    def hold_the_gil(line):
        ctypes.PyDLL(None).usleep(1_500_000)

    script = shell(f"echo half; sleep 0.1; echo go >&2; sleep 0.8; exit {code}")
    with pytest.raises((TimeoutExpired, cuprum.CommandFailed)) as caught:
        run(script, timeout=0.7, on_line=hold_the_gil, stdout=File(archive, atomic=True))
    result = caught.value.result
    assert (result.outcome, result.late, result.returncode) == (outcome, True, code)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("archive", "good")]


def test_a_child_that_survives_sigkill_is_named_and_reaped_later(caplog):
    with simulate() as world:
        world.on("stuck", script=Script().unkillable().sleep(100))
        with pytest.raises(TimeoutExpired, match="could not be confirmed dead") as caught:
            cuprum.run_sync(["stuck"], timeout=10)
        assert world.now == 12.5
        assert caught.value.result.survivors == (world.calls[0].pid,)
        assert caught.value.result.returncode is None
        assert "survivors" in caplog.text
        assert world._engine.loop.runs
        world.advance(100)
        assert not world._engine.loop.runs and not world._system.processes


def test_a_slow_spawn_delays_neither_its_own_deadline_nor_other_runs(tmp_path):
    os.mkfifo(fifo := tmp_path / "nobody reads this")
    os.mkfifo(silent := tmp_path / "nobody writes this")

    async def main():
        stuck = [
            asyncio.create_task(cuprum.run(["true"], stdout=fifo, timeout=30)) for _ in range(5)
        ]
        await asyncio.sleep(0)
        assert (await cuprum.run(cmd("echo", "other"), timeout=10)).ok
        with pytest.raises(TimeoutExpired):
            await cuprum.run(["true"], stdin=silent, timeout=0.2)
        for task in stuck:
            task.cancel()
        await asyncio.wait(stuck)

    with in_time():
        asyncio.run(main())


def test_a_process_whose_first_thread_has_exited_is_not_taken_for_dead():
    code = """
        import ctypes, os, threading, time
        threading.Thread(target=time.sleep, args=(30,)).start()
        print(os.getpid(), flush=True)
        ctypes.CDLL(None).pthread_exit(0)
    """
    with cuprum.start(shell('setsid "$@" & wait', *python(code).argv)) as process:
        daemon = psutil.Process(int(next(process.lines())))
        eventually(lambda: daemon.status() == psutil.STATUS_ZOMBIE)
    eventually(lambda: not daemon.is_running() or daemon.num_threads() == 1)


def test_a_host_that_hides_other_sessions_ids(monkeypatch):
    def refuse(pid):
        raise PermissionError(errno.EPERM, "as on OpenBSD")

    portable.switch_off(monkeypatch)  # Linux's own table reads sessions from /proc.
    monkeypatch.setattr(os, "getsid", refuse)
    assert not alive(time_out(cuprum.run_sync, shell(DESCENDANTS["double fork"])).stdout)
