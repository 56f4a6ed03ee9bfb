"""Growth at ten times the size, a soak, a large batch, and the simulator's rate."""

import asyncio
import contextlib
import gc
import os
import statistics
import subprocess
import threading
import time
from collections import Counter
from functools import reduce
from operator import or_

import psutil

import cuprum
from benchmarks.rounds import expect, peak_memory, race
from cuprum.testing import Script, every_fault, simulate
from cuprum.testing._leaks import no_leaks


def at_once(count):
    batch = cuprum.run_many_sync([["sleep", 0.2]] * count, limit=count)
    expect(len(batch.results), count)


def timeouts_together(count):
    """Only the time from the shared deadline to the last result."""
    with cuprum.budget(0.05) as clock, contextlib.ExitStack() as stack:
        with clock.paused():
            jobs = [stack.enter_context(cuprum.start(["sleep", 60])) for _ in range(count)]
        deadline = time.monotonic() + clock.remaining
        for job in jobs:
            with contextlib.suppress(cuprum.TimeoutExpired):
                job.wait_sync()
        took = time.monotonic() - deadline
        expect({job.stop_sync().outcome for job in jobs}, {cuprum.Outcome.TIMED_OUT})
    return took


def stages(count):
    expect(cuprum.run_sync(reduce(or_, [cuprum.cmd("cat")] * count), input="x").stdout, "x")


def limited_at_once(count):
    limits = cuprum.Limits(memory=1 << 30, cpu_time=60)
    expect(cuprum.run_many_sync([["sleep", 0.2]] * count, limit=count, limits=limits).ok, True)


def session_variables(count):
    """Only the time of one script, in a session that holds so many variables."""
    with cuprum.shell_session() as sh:
        sh.run_sync(f"for ((n = 0; n < {count}; n++)); do declare v$n=$n; done")
        began = time.perf_counter()
        expect(sh.run_sync("echo $v7").stdout, "7\n")
        return time.perf_counter() - began


KEEP = "run_sync(['head', '-c', {}, '/dev/zero'], keep=Keep(65536, 65536))"


def kept(size):
    result = cuprum.run_sync(["head", "-c", size, "/dev/zero"], keep=cuprum.Keep(65536, 65536))
    expect(result.dropped, size - 2 * 65536)


def sampled(workload, size):
    """The median seconds of five tries, and the most threads seen."""
    done, threads, seconds = threading.Event(), [0], []

    def sample():
        while not done.wait(0.002):
            threads[0] = max(threads[0], psutil.Process().num_threads() - 2)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        for _ in range(5):
            began = time.perf_counter()
            seconds.append(workload(size) or time.perf_counter() - began)
    finally:
        done.set()
        sampler.join()
    return {"ms": round(statistics.median(seconds) * 1e3, 1), "threads": threads[0]}


def growth():
    rows = {}
    sizes = {at_once: 300, limited_at_once: 100, timeouts_together: 100, stages: 3, kept: 10**8}
    for workload, size in (sizes | {session_variables: 1000}).items():
        for each in (size, 10 * size):
            time.sleep(0.5)  # Until the threads of the last workload have retired.
            rows[f"{workload.__name__} {each}"] = row = sampled(workload, each)
            if workload is kept:
                row["peak MB"] = round(peak_memory(KEEP.format(each)) / 1e6, 1)
    with cuprum.start(["sleep", 30]), contextlib.ExitStack() as stack:
        for name, target in (
            ("command", ["cat"]),
            ("two stages", cuprum.cmd("cat") | cuprum.cmd("cat")),
        ):
            time.sleep(0.05)
            before = psutil.Process().num_fds()
            stack.enter_context(cuprum.start(target, stdin=cuprum.PIPE))
            time.sleep(0.05)
            rows[f"descriptors of a fed {name}"] = psutil.Process().num_fds() - before
    return rows


async def mixed_run(number):
    target, options = [
        (["echo", number], {"limits": cuprum.Limits(memory=1 << 30)} if number % 2 else {}),
        (cuprum.shell("exit 3"), {}),
        (cuprum.shell("sleep 30 & wait"), {"timeout": 0.02}),
        (["sleep", 30], {}),
        (["no-such-program"], {}),
    ][number % 5]
    try:
        async with asyncio.timeout(number % 20 / 1000 if number % 5 == 3 else None):
            expect((await cuprum.run(target, **options)).stdout, f"{number}\n")
    except (cuprum.CuprumError, TimeoutError) as error:
        return type(error).__name__
    return "success"


def soak():
    async def main():
        for start in range(0, 20_000, 50):
            endings.update(await asyncio.gather(*map(mixed_run, range(start, start + 50))))
            async with cuprum.shell_session(drain=0) as sh:
                await sh.run("word=kept; sleep 30 >/dev/null 2>&1 &")
                expect((await sh.run("echo $word")).stdout, "kept\n")
            if start + 50 in (2_000, 10_000, 20_000):
                gc.collect()
                me = psutil.Process()
                rows[f"after {start + 50}"] = {
                    "MB": round(me.memory_info().rss / 1e6, 1),
                    "descriptors": len(os.listdir("/dev/fd")),
                    "threads": me.num_threads(),
                }

    rows, endings = {}, Counter()
    with no_leaks():
        asyncio.run(main())
    kinds = ["success", "CommandFailed", "TimeoutExpired", "TimeoutError", "ProgramNotFound"]
    expect(endings, dict.fromkeys(kinds, 4000))
    return rows


def once_a_second():
    """Each of ours has to start the supervisor and the watcher, and pays to retire them."""

    def cost(call):
        cpu, began = time.process_time(), time.perf_counter()
        expect(call(["echo", "x"]), b"x\n")
        took = time.perf_counter() - began
        time.sleep(0.5)
        return took, time.process_time() - cpu

    contenders = {
        "cuprum": lambda argv: cuprum.run_sync(argv, timeout=9).stdout_bytes,
        "subprocess": lambda argv: subprocess.run(argv, capture_output=True, timeout=9).stdout,
    }
    rounds = [{name: cost(call) for name, call in contenders.items()} for _ in range(15)]
    return {
        f"{name}, {what}": round(statistics.median(each[name][index] for each in rounds) * 1e3, 2)
        for name in contenders
        for index, what in enumerate(["ms to return", "ms of our own CPU"])
    }


def batch():
    code = "assert run_many_sync(['true'] for _ in range({})).ok"
    small, large = (peak_memory(code.format(count)) for count in (10_000, 100_000))
    return {"bytes per result": round((large - small) / 90_000), "peak MB": round(large / 1e6)}


def simulator():
    def each_in_its_own_world(script, outcome):
        for _ in range(1000):
            with simulate() as world:
                world.on("job", script=script)
                try:
                    result = cuprum.run_sync(["job"], timeout=600)
                except cuprum.TimeoutExpired as error:
                    result = error.result
            expect((result.outcome.name, result.stdout), (outcome, "x"))

    slow, stubborn = Script().out("x").sleep(60), Script().out("x").ignore_stop().hang()
    times = race(
        {
            "success": lambda: each_in_its_own_world(slow, "SUCCEEDED"),
            "timeout and kill": lambda: each_in_its_own_world(stubborn, "TIMED_OUT"),
        },
        5,
    )
    return {
        f"{name}, runs a second": round(1000 / statistics.median(t)) for name, t in times.items()
    }


def faults():
    """``every_fault`` on a script of 20 commands. The mark is 2 seconds."""

    def prepare(world):
        worlds.append(world)
        world.on("step", script=Script().out("done\n").sleep(30))
        return [["step", str(number)] for number in range(20)]

    def blocking(world):
        for argv in prepare(world):
            cuprum.run_sync(argv, timeout=600)

    async def awaiting(world):
        for argv in prepare(world):
            await cuprum.run(argv, timeout=600)

    def standard(world):
        for argv in prepare(world):
            subprocess.run(argv, capture_output=True, check=True, timeout=600)

    def trying(scenario, **options):
        worlds.clear()
        every_fault(scenario, **options)
        expect(sum(len(world.faults) for world in worlds), 20 * 6)

    worlds = []
    ways = {
        "blocking": lambda: trying(blocking),
        "asyncio": lambda: trying(awaiting),
        "trio": lambda: trying(awaiting, backend="trio"),
        "subprocess": lambda: trying(standard, subprocess=True),
    }
    return {f"{name}, s": round(statistics.median(t), 2) for name, t in race(ways, 3).items()}
