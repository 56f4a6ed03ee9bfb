"""How long after its deadline a run is sent its stop signal."""

import asyncio
import contextlib
import statistics
import threading
import time

import cuprum
from benchmarks.rounds import expect
from cuprum.events import Finished, Signalled

TIMEOUT = 0.1


async def probe(delays):
    seen = []
    with cuprum.scope(observe=seen.append), contextlib.suppress(cuprum.TimeoutExpired):
        await cuprum.run(["sleep", 30], timeout=TIMEOUT)
    note(seen, TIMEOUT, delays)


def note(seen, timeout, delays):
    (result,) = [event.result for event in seen if isinstance(event, Finished)]
    expect(result.outcome, cuprum.Outcome.TIMED_OUT)
    sent = next(event.time for event in seen if isinstance(event, Signalled))
    delays.append(sent - result.started_at - timeout)


async def alone(delays):
    for _ in range(100):
        await probe(delays)


async def beside_a_flood(delays):
    async with cuprum.start(["yes"], timeout=60):
        await alone(delays)


async def beside_a_busy_thread(delays):
    def compute():
        while len(delays) < 100:
            pass

    threading.Thread(target=compute, daemon=True).start()
    await alone(delays)


async def amid(delays, disturbance):
    """Runs that have started already, and whose deadlines fall while ``disturbance`` goes on."""
    for _ in range(4):
        probes = []
        for number in range(25):
            seen, timeout = [], 0.2 + number * 0.02
            with cuprum.scope(observe=seen.append):
                probes.append((cuprum.detach(["sleep", 30], timeout=timeout), seen, timeout))
        await asyncio.sleep(0.15)
        await disturbance()
        for job, seen, timeout in probes:
            with contextlib.suppress(cuprum.TimeoutExpired):
                await job.wait()
            note(seen, timeout, delays)


async def burst():
    await asyncio.gather(*(cuprum.run(["true"]) for _ in range(1000)))


async def asleep():
    time.sleep(0.8)


async def computing():
    until = time.monotonic() + 0.8
    while time.monotonic() < until:
        pass


SITUATIONS = {
    "alone": alone,
    "beside a flood": beside_a_flood,
    "beside a busy thread": beside_a_busy_thread,
    "during a burst of 1,000 spawns": lambda delays: amid(delays, burst),
    "event loop blocked in a system call": lambda delays: amid(delays, asleep),
    "event loop blocked in Python code": lambda delays: amid(delays, computing),
}


def measure():
    rows = {}
    for name, situation in SITUATIONS.items():
        delays = []
        asyncio.run(situation(delays))
        percentiles = statistics.quantiles(delays, n=100, method="inclusive")
        rows[name] = {
            "median ms": round(percentiles[49] * 1e3, 1),
            "p99 ms": round(percentiles[98] * 1e3, 1),
        }
    return rows
