"""Times contenders in interleaved rounds, so that a machine's moods hit them all alike."""

import gc
import os
import statistics
import subprocess
import sys
import time

most_rounds = 99
"""Set by ``--rounds``."""


def expect(actual, wanted):
    if actual != wanted:
        raise SystemExit(f"a workload gave {actual!r:.100} in place of {wanted!r:.100}")


def race(contenders, rounds):
    """Each contender's seconds in every round, after one round to warm up."""
    names = list(contenders)
    times = {name: [] for name in names}
    for number in range(min(rounds, most_rounds) + 1):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            gc.collect()
            began = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - began)
    return {name: seconds[1:] for name, seconds in times.items()}


def median_ratio(ours, theirs):
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def busy_cores(contender):
    """Its children's CPU time over the wall time, in five goes."""
    before = os.times()
    for _ in range(5):
        contender()
    _, _, user, system, wall = (b - a for a, b in zip(before, os.times(), strict=True))
    return (user + system) / wall


def peak_memory(code):
    """The peak bytes of a fresh interpreter that runs ``code``."""
    report = "print(next(l for l in open('/proc/self/status') if 'VmHWM' in l).split()[1])"
    script = f"from cuprum import *\n{code}\n{report}"
    return int(subprocess.check_output([sys.executable, "-c", script])) * 1024
