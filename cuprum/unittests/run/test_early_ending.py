"""A simple run is concluded by its caller, and every promise holds all the same."""

import asyncio
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import anyio
import pytest

import cuprum
from cuprum import OutputLimitExceeded, TimeoutExpired, budget, cmd, run_sync, scope, shell
from cuprum._core import early_ending as rules
from cuprum._engine.executor import Executor
from cuprum._engine.loop import Loop
from cuprum._run.run import active_runs
from cuprum._system.posix.exit_watch import ExitWatch
from cuprum._system.posix.tree import PosixChild
from cuprum.unittests.in_program import NO_EARLY_ENDING
from cuprum.unittests.support import (
    GENEROUS,
    SOON,
    alive,
    eventually,
    kill_own,
    linux_only,
    tuned_only,
    written,
)

pytestmark = [linux_only, tuned_only]


@pytest.fixture
def supervised(monkeypatch):
    """The runs that the supervisor has taken over. However busy the machine is, nothing but the
    run's own behaviour hands it over."""

    def take_over(self, real=Executor._take_over_from_launch):
        taken.add(self.shared.plan.run_id)
        real(self)

    if NO_EARLY_ENDING or not hasattr(os, "pidfd_open"):
        pytest.skip("the early ending is switched off, or this Python was built without pidfds")
    taken = set()
    monkeypatch.setattr(Executor, "_take_over_from_launch", take_over)
    monkeypatch.setattr("cuprum._engine.loop.is_swept_up", lambda *facts: False)
    for name in ("LONGEST_UNSUPERVISED", "LONGEST_WAIT_FOR_EXIT"):
        monkeypatch.setattr(rules, name, GENEROUS * 10**9)
    return taken


@pytest.mark.each_loop
def test_an_ordinary_command_needs_no_supervisor(every_run, supervised, tmp_path):
    script = shell('cat; echo "$A $B $PWD"; echo oops >&2; exit 3', env={"A": "a"})
    with scope(env={"B": "b"}), budget(600):
        result = every_run(script, cwd=tmp_path, input="in ", timeout=600, check=False)
    assert (result.stdout, result.stderr) == (f"in a b {tmp_path}\n", "oops\n")
    assert (result.returncode, result.outcome.name, result.late) == (3, "FAILED", False)
    assert result.stages[0].pid > 1 and result.usage.cpu_time > 0 and result.duration > 0
    assert "exit" in str(result.error)
    assert bool(supervised) == (not hasattr(os, "pidfd_open"))


@pytest.mark.parametrize("size", [4095, 4096, 3_000_000])
def test_more_output_is_handed_over_whole(run, supervised, size):
    assert run(["head", "-c", size, "/dev/zero"]).stdout_bytes == bytes(size)
    assert len(supervised) == (size > 4095)


@pytest.mark.parametrize("size", [1, 4000, 5000])
def test_output_that_comes_after_a_pause_is_counted_too(run, supervised, size):
    result = run(shell('printf a; printf b >&2; sleep .05; head -c "$1" /dev/zero', size))
    assert (result.stdout, result.stderr) == ("a" + "\0" * size, "b")
    assert len(supervised) == (size > 4095)


def test_the_wait_does_not_spin_on_pipes_that_have_output_or_have_ended(
    run, supervised, monkeypatch
):
    def look(self, seconds, real=ExitWatch.look):
        looks.append(seconds)
        return real(self, seconds)

    looks = []
    monkeypatch.setattr(ExitWatch, "look", look)
    assert run(shell("echo a; exec 2>&-; sleep .2")).stdout == "a\n"
    assert len(looks) < 10 and not supervised


@pytest.mark.parametrize("size", [0, 1, 4096, 4097, 200_000])
def test_input_of_any_size_arrives_whole_and_ends(run, size):
    data = os.urandom(size)
    assert run(["cat"], input=data, timeout=GENEROUS).stdout_bytes == data


def test_a_little_output_can_still_be_too_much(run, supervised):
    with pytest.raises(OutputLimitExceeded):
        run(["echo", "hello"], max_output=3)


def test_output_that_is_not_kept_is_admitted(run, supervised):
    result = run(["seq", "100"], keep=cuprum.Keep(head=2, tail=4))
    assert (result.stdout, result.truncated, len(supervised)) == ("1\n100\n", True, 1)


def test_a_job_that_is_left_behind_is_handed_over_with_the_exit_code(run, supervised):
    result = run(shell("sleep 30 >/dev/null 2>&1 & echo $!; exit 3"), check=False)
    kill_own(result.stdout)
    assert result.returncode == 3 and len(supervised) == 1


def test_plans_are_remembered_without_the_arguments_or_the_directory(tmp_path, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / name / "sub").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        result = run_sync(cmd("sh", "-c", f"echo {name} $PWD $CUPRUM_RUNS", cwd="sub"))
        said, directory, *_, mark = result.stdout.split()
        assert (said, directory) == (name, str(tmp_path / name / "sub"))
        assert f"echo {name} " in result.stages[0].argv[2]
        assert mark not in run_sync(cmd("printenv", "CUPRUM_RUNS", cwd="sub")).stdout.split()


def test_a_remembered_plan_heeds_the_scope_and_the_budget_of_each_run():
    events = []
    assert run_sync(["true"]).ok
    with scope(observe=events.append):
        run_sync(["true"])
    assert [type(each).__name__ for each in events] == ["Started", "Exited", "Finished"]
    with scope(allow=["false"]), pytest.raises(cuprum.ProgramNotAllowed):
        run_sync(["true"])
    with budget(SOON), pytest.raises(TimeoutExpired) as raised:
        run_sync(["sleep", "30"])
    assert [each.name for each in raised.value.result.tree] == ["sleep"]


def test_a_result_keeps_no_unmasked_argument(supervised):
    result = run_sync(["true", cuprum.Secret("hunter2")])
    assert "hunter2" not in repr(vars(result)) and not supervised


def test_a_code_that_is_ok_ends_early_too(run, supervised):
    result = run(shell("echo found nothing; exit 1", ok_codes=(0, 1)))
    assert (result.ok, result.returncode, result.stdout) == (True, 1, "found nothing\n")
    assert not supervised


def test_a_zero_that_is_not_ok_is_a_failure(run, supervised):
    assert run(cmd("true", ok_codes=[1]), check=False).outcome.name == "FAILED"
    assert not supervised


def test_a_signal_to_the_program_reaches_an_unsupervised_run_of_another_thread(
    supervised, tmp_path
):
    script = shell("trap 'exit 7' TERM; echo $$ >pid; sleep 30 & wait")
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(SystemExit), cuprum.handle_signals():
            call = pool.submit(run_sync, script, cwd=tmp_path)
            eventually(lambda: written(tmp_path / "pid"))
            assert not supervised
            signal.raise_signal(signal.SIGTERM)
        assert call.exception(GENEROUS / 2).result.returncode == 7


def test_after_that_signal_another_thread_starts_nothing(supervised, tmp_path):
    with ThreadPoolExecutor(1) as pool, pytest.raises(SystemExit), cuprum.handle_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            error = pool.submit(run_sync, ["touch", tmp_path / "started"]).exception(GENEROUS)
    assert isinstance(error, cuprum.Interrupted) and not os.listdir(tmp_path)


def test_ctrl_c_under_asyncio_is_passed_on_as_sigint(supervised, tmp_path):
    async def main():
        wait = "for n in $(seq 600); do sleep .05; done"
        script = f"trap 'echo INT >got; exit' INT; sleep .05; kill -INT $PPID; {wait}"
        await cuprum.run(shell(script), cwd=tmp_path)

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert (tmp_path / "got").read_text() == "INT\n"


def test_a_run_that_has_had_a_message_is_the_supervisors(supervised, monkeypatch):
    def look(self, seconds, real=ExitWatch.look):
        seen = real(self, GENEROUS)
        if seen.has_exited:
            # The supervisor does not get the message until the caller has had its chance.
            with patch.object(Loop, "post"):
                active_runs()[0].stop()
        return seen

    monkeypatch.setattr(ExitWatch, "look", look)
    assert run_sync(["true"]).ok and len(supervised) == 1


def test_a_budget_keeps_nothing_of_a_run_that_has_ended_early(supervised):
    class Label(str):
        """Unlike a plain string, it can have a weak reference."""

    with budget(600):
        kept = weakref.ref(label := Label("a"))
        run_sync(["true"], label=label)
        del label
        assert kept() is None and not supervised


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_that_is_forked_during_the_wait_leaves_the_run_alone(supervised, monkeypatch):
    def look(self, seconds, real=ExitWatch.look):
        seen = real(self, seconds)
        if seen.has_exited and (pid := os.fork()):
            statuses.append(os.waitpid(pid, 0)[1])
        return seen

    def reap(self, real=PosixChild.reap):
        return real(self) if os.getpid() == parent else os._exit(1)

    statuses, parent = [], os.getpid()
    monkeypatch.setattr(ExitWatch, "look", look)
    monkeypatch.setattr(PosixChild, "reap", reap)
    try:
        result = run_sync(["echo", "mine"])
    finally:
        if os.getpid() != parent:
            os._exit(0 if isinstance(sys.exception(), RuntimeError) else 2)
    assert (result.stdout, statuses) == ("mine\n", [0])


def test_a_remembered_plan_follows_a_link_that_has_been_switched(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name / "sub").mkdir(parents=True)
        (tmp_path / "link").unlink(missing_ok=True)
        (tmp_path / "link").symlink_to(tmp_path / name / "sub")
        assert run_sync(["printenv", "PWD"], cwd=f"{tmp_path}/link/..").stdout.endswith(
            f"/{name}\n"
        )


def test_the_deadline_holds_while_the_event_loop_is_blocked(loop, tmp_path):
    async def block():
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()
        (pid,) = eventually(lambda: written(tmp_path / "pid"))
        eventually(lambda: not alive(pid))

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(block)
            with pytest.raises(TimeoutExpired):
                await cuprum.run(shell("echo $$ >pid; exec sleep 30"), cwd=tmp_path, timeout=SOON)

    loop(main)


def test_the_deadline_holds_while_a_signal_handler_blocks(tmp_path):
    def block(number, frame):
        (pid,) = eventually(lambda: written(tmp_path / "pid"))
        stopped.append(eventually(lambda: not alive(pid)))

    stopped, previous = [], signal.signal(signal.SIGUSR1, block)
    try:
        with pytest.raises(TimeoutExpired):
            script = "echo $$ >pid; sleep .05; kill -USR1 $PPID; exec sleep 30"
            run_sync(shell(script), cwd=tmp_path, timeout=SOON)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert stopped == [True]


def test_a_blocked_event_loop_neither_holds_up_output_nor_makes_a_run_late(
    loop, tmp_path, monkeypatch
):
    async def block():
        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()
        (pid,) = eventually(lambda: written(tmp_path / "pid"))
        eventually(lambda: not os.path.exists(f"/proc/{pid}"))
        time.sleep(0.2)
        unblocked_at.append(time.monotonic())

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(block)
            script = shell("sleep .05; head -c 1000000 /dev/zero; echo $$ >pid")
            return await cuprum.run(script, cwd=tmp_path)

    unblocked_at = []
    monkeypatch.setattr(rules, "LONGEST_UNSUPERVISED", 2 * GENEROUS * 10**9)
    result = loop(main)
    assert len(result.stdout_bytes) == 1_000_000 and result.exited_at < unblocked_at[0]


def test_an_interruption_just_after_the_reaping_loses_neither_the_status_nor_a_job(
    supervised, monkeypatch, tmp_path
):
    def reap(self, real=PosixChild.reap):
        exit = real(self)
        if threading.get_ident() == threading.main_thread().ident:
            raise KeyboardInterrupt
        return exits.append(exit) or exit

    exits = []
    monkeypatch.setattr(PosixChild, "reap", reap)
    with pytest.raises(KeyboardInterrupt):
        run_sync(shell("exec >&- 2>&-; sleep 30 & echo $! >pid; exit 3"), cwd=tmp_path)
    assert exits[0].returncode == 3 and exits[0].lingers
    if alive(pid := written(tmp_path / "pid")[0]):  # The run had ended by itself.
        kill_own(pid)


def test_the_supervisor_stays_during_a_string_of_runs_that_it_never_hears_of(supervised):
    from cuprum._system import engines

    run_sync(["true"])
    loop, until = engines._real.loop_for_new_run(), time.monotonic() + 0.5
    while time.monotonic() < until:
        began = time.monotonic()
        run_sync(["true"])
        if time.monotonic() - began > 0.05:
            pytest.skip("the machine is too busy to keep the runs close together")
    assert engines._real.loop_for_new_run() is loop and not supervised
