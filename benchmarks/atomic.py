"""1 GiB into an atomic file, beside a child that writes the file itself and is then synced."""

import asyncio
import os
import statistics
import subprocess
import tempfile
import time

import cuprum
from benchmarks.rounds import expect, median_ratio, peak_memory, race

GIB = 1 << 30
PRODUCERS = {
    "8 KiB writes": ["head", "-c", str(GIB), "/dev/zero"],
    "1 MiB writes": ["dd", "if=/dev/zero", "bs=1048576", "count=1024", "status=none"],
}


def directly(argv, path):
    with open(f"{path}.tmp", "wb") as file:
        subprocess.run(argv, stdout=file, check=True)
        os.fsync(file.fileno())
    os.replace(file.name, path)


async def on_a_loop(argv, path, gaps):
    """Notes how long the loop takes over each sleep of a millisecond."""
    run = asyncio.create_task(cuprum.run(argv, stdout=cuprum.File(path, atomic=True)))
    while not run.done():
        began = time.perf_counter()
        await asyncio.sleep(0.001)
        gaps.append(time.perf_counter() - began)
    await run


def compare(argv, path):
    gaps = []
    contenders = {
        "direct": lambda: directly(argv, path),
        "through cat": lambda: directly(["sh", "-c", '"$@" | cat', "sh", *argv], path),
        "blocking": lambda: cuprum.run_sync(argv, stdout=cuprum.File(path, atomic=True)),
        "async": lambda: asyncio.run(on_a_loop(argv, path, gaps)),
    }
    times = race(contenders, 11)
    expect(os.path.getsize(path), GIB)
    return {
        "direct seconds": statistics.median(times["direct"]),
        **{name: median_ratio(times[name], times["direct"]) for name in [*times][1:]},
        "longest turn of the loop, ms": max(gaps) * 1000,
        "peak MB": peak_memory(f"run_sync({argv}, stdout=File({path!r}, atomic=True))") / 1e6,
    }


def measure():
    with tempfile.TemporaryDirectory() as directory:
        return {name: compare(argv, f"{directory}/out") for name, argv in PRODUCERS.items()}
