"""``World.run``, and what a world does on an event loop that is not its own."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import anyio
import pytest
import trio

import cuprum
from cuprum import run, run_sync
from cuprum.testing import Script, _event_loops, _virtual, simulate

HANG = Script().hang().ignore_stop().command()


def sleep(seconds):
    return Script().sleep(seconds).command()


@pytest.fixture(autouse=True)
def _nothing_left():
    """Turns the leak check off, since anyio and trio keep an idle thread for ten seconds."""


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


@pytest.fixture
def world_run(cuprum_world, backend):
    return partial(cuprum_world.run, backend=backend)


@pytest.mark.each_loop
def test_the_loops_timers_and_the_processes_share_one_clock(cuprum_world, world_run):
    async def main():
        await anyio.sleep(3600)
        with anyio.move_on_after(100) as in_time:
            await run(sleep(99))
        with anyio.move_on_after(100) as too_slow:
            await run(HANG)
        return in_time.cancelled_caught, too_slow.cancelled_caught

    assert world_run(main) == (False, True)
    assert (cuprum_world.now, cuprum_world.calls[1].signals) == (3801, [15, 9])


def test_asyncios_own_timeout_fires(cuprum_world):
    async def main():
        async with asyncio.timeout(5):
            await asyncio.gather(run(sleep(1)), run(sleep(3600)))

    with pytest.raises(TimeoutError):
        cuprum_world.run(main)
    assert cuprum_world.now == 5 and [each.returncode for each in cuprum_world.calls] == [0, -15]


@pytest.mark.each_loop
def test_a_live_process_can_be_talked_to(cuprum_world, world_run):
    async def main():
        script = Script().sleep(10).out("? ").expect("y").sleep(10).out("done\n")
        async with cuprum.start(script.command(), stdin=cuprum.PIPE) as process:
            with pytest.raises(TimeoutError):
                await process.expect("? ", timeout=3)
            await anyio.sleep(60)
            await process.send("y")
            return (await process.wait()).stdout

    assert (world_run(main), cuprum_world.now) == ("? done\n", 73)


async def a_command():
    with suppress(Exception):
        await run(HANG)


async def a_shielded_command():
    with anyio.CancelScope(shield=True):
        await run(HANG)


async def an_event():
    await anyio.Event().wait()


async def beside_a_ticking_task():
    async with anyio.create_task_group() as group:
        group.start_soon(a_command)
        while True:
            await anyio.sleep(1)


async def in_a_thread():
    await anyio.to_thread.run_sync(run_sync, HANG)


@pytest.mark.each_loop
@pytest.mark.parametrize(
    "main",
    [
        a_command,
        a_shielded_command,
        an_event,
        anyio.sleep_forever,
        beside_a_ticking_task,
        in_a_thread,
    ],
)
def test_a_wait_that_can_never_end_raises(main, backend, monkeypatch):
    monkeypatch.setattr(_event_loops, "_MOST_TICKS", 100)
    with pytest.raises(AssertionError, match="for ever"), simulate() as world:
        with pytest.raises(AssertionError, match="for ever") as from_run:
            world.run(main, backend=backend)
    assert from_run.value and world.now < 200


@pytest.mark.each_loop
def test_the_clock_waits_for_work_in_a_thread(cuprum_world, world_run):
    async def main():
        with anyio.fail_after(0.001):
            await anyio.to_thread.run_sync(time.sleep, 0.05)
        await anyio.to_thread.run_sync(time.sleep, 0.05)

    world_run(main)
    assert cuprum_world.now == 0


def test_a_task_that_cannot_be_cancelled_is_abandoned():
    # This is in a program of its own, since the abandoned tasks complain when they are collected.
    code = """if True:
        import trio, cuprum.testing
        async def main():
            with trio.CancelScope(shield=True):
                await trio.sleep_forever()
        with cuprum.testing.simulate(subprocess=True) as world:
            world.run(main, backend="trio")
    """
    done = run_sync([sys.executable, "-c", code], check=False, timeout=60)
    assert "AssertionError: this would wait for ever" in done.stderr


def test_it_waits_for_asyncios_executors_and_for_plain_threads(cuprum_world):
    async def main():
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        async with asyncio.timeout(0.001):
            await asyncio.to_thread(time.sleep, 0.05)
            threading.Timer(0.05, loop.call_soon_threadsafe, [done.set]).start()
            await done.wait()
            with ThreadPoolExecutor() as pool:
                await loop.run_in_executor(pool, time.sleep, 0.05)

    cuprum_world.run(main)
    assert cuprum_world.now == 0


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_thread_that_ends_just_after_the_loop_has_looked_is_heard(
    cuprum_world, monkeypatch, backend
):
    def idle(*args, real=_event_loops.Pacer.idle):
        while threads:
            has_looked.set()
            threads.pop().join()
        real(*args)

    async def main():
        done = anyio.Event()
        if backend == "trio":
            call_soon = trio.lowlevel.current_trio_token().run_sync_soon
        else:
            call_soon = asyncio.get_running_loop().call_soon_threadsafe
        threads.append(threading.Thread(target=lambda: has_looked.wait(30) and call_soon(done.set)))
        threads[0].start()
        await done.wait()

    threads, has_looked = [], threading.Event()
    monkeypatch.setattr(_event_loops.Pacer, "idle", idle)
    cuprum_world.run(main, backend=backend)
    assert cuprum_world.now == 0


@pytest.mark.each_loop
def test_blocking_calls_in_threads_keep_step_with_the_tasks(cuprum_world, world_run):
    def blocking(seconds):
        run_sync(sleep(seconds))
        ends.append(cuprum_world.now)

    async def main():
        async with anyio.create_task_group() as group:
            for seconds in (30, 10):
                group.start_soon(anyio.to_thread.run_sync, blocking, seconds)
            await anyio.sleep(20)
            ends.append(cuprum_world.now)

    ends = []
    world_run(main)
    assert ends == [10, 20, 30]


def test_a_thread_that_waits_for_a_tasks_timer_is_not_a_deadlock(cuprum_world, monkeypatch):
    monkeypatch.setattr(_event_loops, "PATIENCE", 0.05)

    async def main():
        asyncio.get_running_loop().call_later(0.01, (event := threading.Event()).set)
        return await asyncio.to_thread(event.wait, 30)

    assert cuprum_world.run(main)


def test_asyncios_subprocesses_are_on_the_real_clock(cuprum_subprocess):
    async def main():
        quick = await asyncio.create_subprocess_exec("quick")
        code = await asyncio.wait_for(quick.wait(), 30)
        stuck = await asyncio.create_subprocess_exec("stuck")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(stuck.wait(), 0.05)
        stuck.kill()
        return code, await stuck.wait()

    cuprum_subprocess.on("quick", script=Script().sleep(0.05).exit(3))
    cuprum_subprocess.on("stuck", script=Script().hang())
    assert cuprum_subprocess.run(main) == (3, -9)


def test_on_another_loop_a_stuck_world_gives_up_and_names_world_run(loop, monkeypatch):
    monkeypatch.setattr(_virtual, "PATIENCE", 0.05)
    with pytest.raises(AssertionError, match=r"for ever.*world\.run"), simulate():
        loop(a_command)


def test_an_unknown_backend_is_refused(cuprum_world):
    with pytest.raises(ValueError, match="'asyncio' or 'trio', not 'uvloop'"):
        cuprum_world.run(an_event, backend="uvloop")
