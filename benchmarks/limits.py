"""What limits cost and how closely they hold, and a timeout on a crowded host."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cuprum
from benchmarks.rounds import expect
from cuprum import Limits

MB = 1_000_000
CORES = os.cpu_count()
ALLOCATE = """
import sys, time
time.sleep(float(sys.argv[1]))
held = [b"x" * 10_000_000 for _ in range(300)]
"""
ON_EVERY_CORE = f'for n in $(seq {CORES}); do "$@" & done; wait'


def past_the_limit(target, **limit):
    """What it had used when it was caught, or by its end if that is more."""
    try:
        cuprum.run_sync(target, limits=Limits(**limit), timeout=60)
    except cuprum.LimitExceeded as error:
        usage = error.result.usage
        in_the_end = usage.peak_memory if error.limit == "memory" else usage.cpu_time
        return max(error.used, in_the_end or 0) - limit[error.limit]
    raise SystemExit("a workload stayed within its limit")


def spread(values, digits):
    return {"median": round(statistics.median(values), digits), "most": round(max(values), digits)}


def overshoot():
    def allocating(*wrapper):
        # They sleep first, so that the burst finds the samples at their rarest.
        targets = [(sys.executable, "-Sc", ALLOCATE, 1 + n / 20) for n in range(6)]
        if wrapper:
            targets = [cuprum.shell(*wrapper, *target) for target in targets]
        return spread([past_the_limit(each, memory=256 * MB) / MB for each in targets], 0)

    spinning = cuprum.shell(ON_EVERY_CORE, "timeout", 30, "sh", "-c", "while :; do :; done")
    return {
        "MB past 256, one process": allocating(),
        "MB past 256, one on every core": allocating(ON_EVERY_CORE),
        "CPU seconds past 1, every core": spread(
            [past_the_limit(spinning, cpu_time=1) for _ in range(6)], 2
        ),
    }


def watching():
    """The host's percent of a core while 100 runs wait, once they are two seconds old."""
    rows = {}
    for memory in (1000, 512, 128):
        limits = Limits(memory=memory * MB, cpu_time=60, processes=64)
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                stack.enter_context(cuprum.start(["sleep", 60], limits=limits))
            time.sleep(2)
            began, cpu = time.monotonic(), time.process_time()
            time.sleep(3)
            share = (time.process_time() - cpu) / (time.monotonic() - began)
        rows[f"percent of a core, limit {memory} MB"] = round(100 * share, 1)
    return rows


def deadline_to_return():
    try:
        cuprum.run_sync(["sleep", 30], timeout=0.1)
    except cuprum.TimeoutExpired as error:
        took = time.monotonic() - error.result.started_at - 0.1
        expect(error.result.search_failed, False)
        return took * 1e3


def crowd():
    """Milliseconds from a deadline to the return, with and without 2,000 other processes."""
    quiet, crowded, first = [], [], []
    others = "exec 3<&0; for n in $(seq 2000); do cat <&3 & done; echo; wait"
    for _ in range(3):
        quiet += [deadline_to_return() for _ in range(15)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["sh", "-c", others], **pipes) as shell:  # They end with its stdin.
            shell.stdout.readline()
            time.sleep(0.5)
            first.append(deadline_to_return())
            crowded += [deadline_to_return() for _ in range(15)]
    quiet, crowded, first = map(statistics.median, (quiet, crowded, first))
    rows = {"quiet": quiet, "crowded": crowded, "first in a crowd": first, "ratio": crowded / quiet}
    return {name: round(value, 1) for name, value in rows.items()}


def agreement():
    """Our CPU time and peak over those of GNU time, which wraps the same run."""
    function = "int f{0}(int x) {{ while (x % {0}) x = x * x + {0}; return x; }}\n"
    programs = {"gcc": ["gcc", "-O2", "-c", "a.c"], "sort": ["sort", "-n", "a", "-o", os.devnull]}
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.c").write_text("".join(map(function.format, range(2, 800))))
        cuprum.run_sync(["seq", 2_000_000], stdout=Path(folder, "a"))
        for host, ballast in (("small host", 0), ("1 GB host", 1000 * MB)):
            held = b"x" * ballast
            for name, argv in programs.items():
                timed = ["/usr/bin/time", "-f%U %S %M", *argv]
                result = cuprum.run_sync(timed, cwd=folder, limits=Limits() if held else None)
                user, system, kilobytes = map(float, result.stderr.split())
                cpu, peak = result.usage.cpu_time, result.usage.peak_memory
                rows[f"{name}, {host}"] = {
                    "cpu": round(cpu / (user + system), 2),
                    "memory": peak and round(peak / 1024 / kilobytes, 2),
                }
    return rows


BENCHMARKS = {
    "overshoot": overshoot,
    "watching": watching,
    "crowded-host": crowd,
    "agreement": agreement,
}
