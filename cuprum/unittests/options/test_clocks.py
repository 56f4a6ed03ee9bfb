"""Budgets and the idle watch."""

import math
import threading

import anyio
import pytest

import cuprum
from cuprum import DEVNULL, Outcome, TimeoutExpired, budget, remaining, run_sync, shell
from cuprum.testing import Script
from cuprum.unittests.support import eventually_async, in_time, python, written

HANG = Script().hang().command()


def fired(run, target, **options):
    with in_time(), pytest.raises(TimeoutExpired) as caught:
        run(target, **options)
    return caught.value.clock, caught.value.timeout


def test_a_host_that_cancels_early_is_seen_and_recorded(loop, seen, tmp_path):
    """195 s allowed inside a 300 s turn, but the host gives up at 88 s, and the child exits 0."""
    job = shell("trap 'exit 0' TERM; sleep 30 & echo >up; wait", cwd=tmp_path)

    async def give_up(host):
        await eventually_async(lambda: written(tmp_path / "up") is not None)
        host.deadline = anyio.current_time()

    async def main():
        async with anyio.create_task_group() as group:
            with budget(300), anyio.move_on_after(88) as host:
                # uvloop's clock may not have moved, and its sum can round to just over 88.
                assert 70 < round(remaining(), 6) <= 88
                group.start_soon(give_up, host)
                await cuprum.run(job, timeout=195)

    loop(main)
    result = seen[-1].result
    assert (result.outcome, result.returncode, result.ok) == (Outcome.CANCELLED, 0, False)


def test_remaining_sees_trios_own_deadline():
    import trio

    async def main():
        with trio.move_on_after(88):
            return remaining()

    assert 70 < round(trio.run(main), 6) <= 88 and remaining() == math.inf


def test_the_error_names_the_outer_clock_that_cut_an_inner_limit_short(run, cuprum_world):
    with budget(300), budget(900) as inner:
        cuprum_world.advance(100)
        assert remaining() == inner.remaining == 200
        with pytest.raises(TimeoutExpired, match="budget of 300s") as caught:
            run(HANG, timeout=600)
    assert (caught.value.clock, caught.value.timeout, cuprum_world.now) == ("budget", 300, 300)


def test_a_budget_ends_a_real_run_and_then_starts_nothing(run, seen):
    with budget(0.2) as clock:
        assert fired(run, ["sleep", 30]) == ("budget", 0.2)
        del seen[:]
        with clock.paused():
            assert fired(run, ["true"]) == ("budget", 0.2) and remaining() == 0
    assert [type(event).__name__ for event in seen] == ["Finished"]


def test_a_slow_approval_costs_nothing_even_for_a_run_in_flight(cuprum_world):
    with budget(60) as outer, budget(None) as middle, cuprum.start(HANG) as process:
        cuprum_world.advance(50)
        first, second = middle.paused(), outer.paused()
        first.__enter__()
        cuprum_world.advance(500)
        second.__enter__()
        first.__exit__(None, None, None)
        with middle.paused():
            cuprum_world.advance(500)
        assert remaining() == 10
        second.__exit__(None, None, None)
        with pytest.raises(TimeoutExpired):
            process.wait_sync()
    assert cuprum_world.now == 1060


def test_a_pause_stops_neither_a_runs_timeout_nor_an_inner_budget(cuprum_world):
    with budget(1) as outer, outer.paused():
        assert fired(run_sync, HANG, timeout=5) == ("timeout", 5)
        with budget(7):
            assert fired(run_sync, HANG) == ("budget", 7)


def test_a_pause_from_another_thread_reaches_a_real_run():
    with budget(1) as clock, cuprum.start(["sleep", 30]) as process:
        pause = clock.paused()
        thread = threading.Thread(target=pause.__enter__)
        thread.start()
        thread.join()
        assert process.wait_sync(1.2) is None
        pause.__exit__(None, None, None)
        with in_time(), pytest.raises(TimeoutExpired):
            process.wait_sync()
    assert not clock._clock.listeners


def test_a_detached_run_is_under_no_budget(cuprum_world):
    with budget(1):
        job = cuprum.detach(Script().sleep(100).command())
    assert job.wait_sync().ok


def test_idle_fires_a_window_after_the_last_progress(run, cuprum_world):
    script = Script().sleep(50).err("x").sleep(50).out("y").hang()
    assert fired(run, script.command(), idle_timeout=60) == ("idle", 60)
    assert cuprum_world.now == 160


def test_work_and_heartbeats_are_progress(cuprum_world):
    build = Script().work(1000).command()
    assert run_sync(build, idle_timeout=60).ok
    assert fired(run_sync, build, idle_timeout=60, idle_on="output") == ("idle", 60)
    with cuprum.start(HANG, idle_timeout=60) as process:
        for _ in range(5):
            assert process.wait_sync(50) is None
            process.heartbeat()


SPIN = "import time\nend = time.monotonic() + {}\nwhile time.monotonic() < end: pass"


def test_a_silent_build_is_not_idle(every_run):
    compiler = python(SPIN.format(1.5)).argv
    assert every_run(shell('setsid "$@" & wait', *compiler), idle_timeout=0.7).ok


def test_timeout_still_ends_a_child_that_spins(run):
    assert fired(run, python(SPIN.format(30)), idle_timeout=0.7, timeout=1.2) == ("timeout", 1.2)


def test_a_real_sleeper_is_idle(every_run):
    assert fired(every_run, shell("echo a; sleep 30"), idle_timeout=0.2) == ("idle", 0.2)


@pytest.mark.parametrize("idle_on", ["work", "output"])
def test_output_counts_wherever_it_goes(tmp_path, idle_on):
    trickle = Script()
    for _ in range(12):
        trickle = trickle.out("x").sleep(0.1)
    options = {"stdout": cuprum.File(tmp_path / "log", atomic=True), "stderr": DEVNULL}
    run_sync(trickle.command(), idle_timeout=0.7, idle_on=idle_on, **options)
    assert (tmp_path / "log").read_text() == "x" * 12


def test_being_held_up_by_our_own_reader_is_not_idle(cuprum_world):
    cuprum_world.on("flood", script=Script().out(b"x" * 5_000_000))
    with cuprum.start(["flood"], idle_timeout=10) as process:
        chunks = process.chunks()
        cuprum_world.advance(100)
        assert cuprum_world.calls[0].returncode is None
        assert sum(map(len, chunks)) == 5_000_000
