"""What a run costs, and how late it is, on a host or an event loop that is crowded."""

import asyncio
import contextlib
import subprocess
import time

import cuprum
from benchmarks.rounds import expect


def idle_limits():
    """Our CPU time while one idle run is watched, alone and beside processes that began later."""

    def cost(strangers):
        with contextlib.ExitStack() as stack:
            limits = cuprum.Limits(memory=1 << 30)
            stack.enter_context(cuprum.start(["sleep", 60], limits=limits))
            for _ in range(strangers):
                stack.callback(stack.enter_context(subprocess.Popen(["sleep", "60"])).kill)
            time.sleep(1)
            began = time.process_time()
            time.sleep(3)
            return (time.process_time() - began) / 3

    alone, crowded = cost(0), cost(1000)
    return {"% of a core alone": round(100 * alone, 2), "ratio": round(crowded / alone, 1)}


def gathered():
    """When a run with a timeout of 0.3 s returns, if it is gathered with 1,200 others."""

    async def bounded(began):
        with contextlib.suppress(cuprum.TimeoutExpired):
            await cuprum.run(["sleep", 30], timeout=0.3)
        return time.monotonic() - began

    async def main(place):
        calls = [cuprum.run(["true"], timeout=120) for _ in range(1200)]
        calls.insert(place, bounded(time.monotonic()))
        return round((await asyncio.gather(*calls))[place], 2)

    return {"seconds if first": asyncio.run(main(0)), "seconds if last": asyncio.run(main(1200))}


def mass_timeout(count=2000):
    """Our CPU time to start so many and time them all out together, over asyncio's."""

    async def ours(deadline):
        with contextlib.suppress(cuprum.TimeoutExpired):
            async with cuprum.start(["sleep", 60], timeout=deadline - time.monotonic()) as process:
                await process.wait()
        return process.poll().returncode

    async def theirs(deadline):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = await asyncio.create_subprocess_exec("sleep", "60", **pipes)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.communicate(), deadline - time.monotonic())
        process.terminate()
        return await process.wait()

    async def cost(run):
        began, deadline = time.process_time(), time.monotonic() + count / 100
        expect(set(await asyncio.gather(*(run(deadline) for _ in range(count)))), {-15})
        return time.process_time() - began

    mine, asyncios = asyncio.run(cost(ours)), asyncio.run(cost(theirs))
    return {"seconds of CPU": round(mine, 2), "ratio": round(mine / asyncios, 1)}


BENCHMARKS = {"idle-limits": idle_limits, "gathered": gathered, "mass-timeout": mass_timeout}
