"""What a durable run costs: to submit, to keep, to read, and to learn of its end."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import psutil

import cuprum
from benchmarks.rounds import expect, median_ratio, race


def submitting(places):
    runs = []
    times = race(
        {
            "submit": lambda: runs.append(cuprum.submit(["true"], next(places))),
            "import": lambda: subprocess.run([sys.executable, "-c", "import cuprum"], check=True),
        },
        15,
    )
    expect(all(run.wait_sync().ok for run in runs), True)
    return {
        "submit, ms": round(statistics.median(times["submit"]) * 1e3, 1),
        "submit over import (at most 2)": round(median_ratio(times["submit"], times["import"]), 2),
    }


def waiting(places):
    """The resident memory of the monitor and its watcher, with a secret to mask and without."""
    rows = {}
    for name, env in (("", {}), (", with a secret", {"TOKEN": cuprum.Secret("hunter22")})):
        run = cuprum.submit(cuprum.shell("seq 1000000; exec sleep 60"), next(places), env=env)
        while run.read(-8) != b"1000000\n":
            time.sleep(0.1)
        header = json.loads(Path(run.directory, "run.json").read_text())
        monitor = psutil.Process(header["monitor_pid"])
        ours = [monitor, *(each for each in monitor.children() if each.name() != "sleep")]
        megabytes = sum(each.memory_info().rss for each in ours) / 1e6
        rows[f"MB while waiting{name} (under 30)"] = round(megabytes, 1)
        run.stop_sync()
    return rows


def reading(places):
    def reader(size):
        script = cuprum.shell('head -c "$1" /dev/zero; exec sleep 600', size)
        runs.append(run := cuprum.submit(script, next(places), max_output=None))
        while not run.read(size - 1):
            time.sleep(0.1)
        return lambda: [expect(len(run.read(size - 4096)), 4096) for _ in range(200)]

    runs = []
    try:
        times = race({"small": reader(10_000), "large": reader(10**9)}, 15)
    finally:
        for run in runs:
            run.stop_sync()
    return {
        "read, microseconds": round(statistics.median(times["large"]) / 200 * 1e6),
        "read in 1 GB over 10 kB (about 1)": round(median_ratio(times["large"], times["small"]), 2),
    }


def noticing(places):
    delays = []
    for number in range(20):
        result = cuprum.submit(["sleep", 0.2 + number / 1000], next(places)).wait_sync()
        delays.append((time.monotonic() - result.exited_at) * 1e3)
    return {
        "ms from the end to wait's return, median": round(statistics.median(delays), 1),
        "the same, most (under 100)": round(max(delays), 1),
    }


def measure():
    with tempfile.TemporaryDirectory() as folder:
        places = (Path(folder, str(number)) for number in count())
        return submitting(places) | waiting(places) | noticing(places) | reading(places)
