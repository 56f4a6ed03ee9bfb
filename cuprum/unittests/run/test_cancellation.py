"""Cancellation and Ctrl-C."""

import asyncio
import os
import signal
import subprocess
import threading
import time

import anyio
import psutil
import pytest

import cuprum
from cuprum import Outcome, shell
from cuprum._run import awaiting
from cuprum._system.engines import retire_idle_supervisors
from cuprum.events import Finished, Signalled
from cuprum.unittests.support import (
    GENEROUS,
    NO_WAKE_UP,
    alive,
    eventually,
    eventually_async,
    host_argv,
    in_time,
    started,
    written,
)

pytestmark = pytest.mark.each_loop


def results(events):
    return [event.result for event in events if isinstance(event, Finished)]


def test_the_tree_is_dead_and_reaped_before_cancellation_propagates(loop, tmp_path, seen):
    script = "trap 'sleep 0.1; echo tidied; exit 0' TERM; setsid sleep 30 & echo $$ $! >pids; wait"

    async def cancelled_run():
        try:
            await cuprum.run(shell(script, cwd=tmp_path), grace=20)
        finally:
            assert not psutil.pid_exists(int(pids[0])) and not alive(pids[1])

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(cancelled_run)
            pids.extend(await eventually_async(lambda: written(tmp_path / "pids")))
            group.cancel_scope.cancel()

    pids = []
    loop(main)
    (result,) = results(seen)
    assert (result.outcome, result.returncode, result.stdout) == (Outcome.CANCELLED, 0, "tidied\n")


@pytest.mark.asyncio
async def test_a_repeated_cancel_skips_the_rest_of_grace(tmp_path, seen):
    script = shell("trap '' TERM; echo $$ >pid; sleep 30", cwd=tmp_path)
    task = asyncio.create_task(cuprum.run(script, grace=60))
    (pid,) = await eventually_async(lambda: written(tmp_path / "pid"))
    task.cancel()
    await eventually_async(lambda: any(isinstance(event, Signalled) for event in seen))
    assert alive(pid) and not task.done()
    with in_time():
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
    assert task.cancelled() and not psutil.pid_exists(int(pid))
    assert [e.signal for e in seen if isinstance(e, Signalled) and e.stage == 0] == [15, 9]


@pytest.mark.asyncio
async def test_asyncio_timeout_is_recorded_as_a_cancellation(seen, caplog):
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(0.1):
            assert cuprum.remaining() == float("inf")
            await cuprum.run(["sleep", 30])
    assert not isinstance(caught.value, cuprum.CuprumError)
    assert [result.outcome for result in results(seen)] == [Outcome.CANCELLED]
    assert "abandoned" in caplog.text


def test_a_cancel_that_comes_as_a_wait_runs_out_is_not_lost(tmp_path):
    os.mkfifo(fifo := tmp_path / "nobody reads this")

    async def main():
        task = asyncio.create_task(cuprum.run(["true"], stdout=fifo, timeout=GENEROUS))
        await asyncio.sleep(0.1)
        # The run's next try of the FIFO and the cancellation fall due in one turn of the loop.
        asyncio.get_running_loop().call_later(0.05, task.cancel)
        time.sleep(0.1)
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


@pytest.mark.parametrize("delay", [0, 0.05])
def test_a_scope_that_runs_out_with_a_wait_catches_its_own_cancellation(tmp_path, delay):
    os.mkfifo(fifo := tmp_path / "nobody reads this")

    async def main():
        with anyio.move_on_after(0.3 + delay) as scope:
            # With the loop held up, the run's next try of the FIFO falls due in the same turn.
            asyncio.get_running_loop().call_later(0.299, time.sleep, 0.2)
            await cuprum.run(["true"], stdout=fifo, timeout=GENEROUS)
        assert scope.cancelled_caught and asyncio.current_task().cancelling() == 0

    asyncio.run(main())


def test_a_cancel_that_comes_as_a_probe_runs_out_is_not_lost():
    async def probe():
        asyncio.get_running_loop().call_later(0.6, asyncio.current_task().cancel)
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_soon(time.sleep, 0.7)
        await asyncio.sleep(30)

    async def main():
        async with cuprum.start(["sleep", 30]) as process:
            task = asyncio.create_task(process.ready(probe=probe, timeout=0.5))
            await asyncio.wait([task])
            assert task.cancelled()

    asyncio.run(main())


def test_fifty_runs_cancelled_while_starting(loop, seen):
    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(50):
                group.start_soon(cuprum.run, shell("sleep 30") | shell("cat"))
            await eventually_async(lambda: seen)
            group.cancel_scope.cancel()

    with in_time():
        loop(main)
    # A call that was still waiting for its turn to launch never became a run.
    begun = {event.run_id for event in seen}
    assert [result.outcome for result in results(seen)] == [Outcome.CANCELLED] * len(begun)
    retire_idle_supervisors()  # It takes the watcher with it.
    assert not psutil.Process().children()


def test_a_cancelled_scope_starts_nothing(loop, seen):
    async def main():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await cuprum.run(["true"])
        return scope.cancelled_caught

    assert loop(main) and seen == []


@pytest.mark.asyncio
async def test_a_coroutine_that_is_thrown_away_loses_its_tree(seen):
    running = cuprum.run(["sleep", 30])
    running.send(None)
    running.close()
    (result,) = await eventually_async(lambda: results(seen))
    assert result.outcome is Outcome.CANCELLED


CALLS = {
    "blocking": "run_sync(target, **options)",
    "asyncio": "asyncio.run(run(target, **options))",
    "trio": "import trio; trio.run(lambda: run(target, **options))",
    "batch": "run_many_sync([target], **options)",
    "block": "with start(target, **options): time.sleep(30)",
}


def interruptible(call, script):
    code = f"""
        target, options = shell(sys.argv[1]), dict(stdout=INHERIT, grace=20)
        try:
            {call}
        except KeyboardInterrupt:
            print("KeyboardInterrupt")
    """
    return started(host_argv(code, script), stdin=subprocess.DEVNULL)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ctrl_c_gives_the_tree_one_sigint_and_grace(call):
    script = "trap 'echo INT' INT; sh -c 'sleep .1; echo up; exec sleep 30'; sleep 0.2; echo tidied"
    with in_time(), interruptible(call, script) as host:
        assert host.stdout.readline() == "up\n"
        host.send_signal(signal.SIGINT)
        assert host.stdout.read().split() == ["INT", "tidied", "KeyboardInterrupt"]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_second_ctrl_c_kills_at_once(call):
    script = "trap 'echo INT' INT; sleep .1; echo $$; for i in $(seq 300); do sleep .1; done"
    with in_time(), interruptible(call, script) as host:
        pid = host.stdout.readline()
        host.send_signal(signal.SIGINT)
        assert host.stdout.readline() == "INT\n"
        host.send_signal(signal.SIGINT)
        assert host.stdout.readline() == "KeyboardInterrupt\n"
        assert not alive(pid)


@pytest.mark.asyncio
async def test_a_second_interruption_as_the_clean_up_begins_still_waits(monkeypatch, tmp_path):
    class Again(BaseException):
        pass

    def interrupted_once(**options):
        monkeypatch.undo()
        raise Again

    script = shell("trap '' TERM; echo $$ >pid; sleep 30", cwd=tmp_path)
    task = asyncio.create_task(cuprum.run(script, grace=60))
    (pid,) = await eventually_async(lambda: written(tmp_path / "pid"))
    monkeypatch.setattr(awaiting, "CancelScope", interrupted_once)
    task.cancel()
    with in_time(), pytest.raises(asyncio.CancelledError):
        await task
    assert not psutil.pid_exists(int(pid))


@pytest.mark.skipif(NO_WAKE_UP, reason="this is what the wake-up is for")
def test_a_ctrl_c_that_does_not_end_the_wait_is_still_seen(tmp_path):
    def press():
        eventually(lambda: written(tmp_path / "pid"))
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)

    (thread := threading.Thread(target=press)).start()
    with in_time(), pytest.raises(KeyboardInterrupt):
        cuprum.run_sync(shell("echo $$ >pid; exec sleep 30", cwd=tmp_path))
    thread.join()
