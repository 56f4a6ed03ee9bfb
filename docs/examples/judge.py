"""Runs each Python program in a folder under limits, and prints a table of verdicts.

Usage: python judge.py FOLDER INPUT EXPECTED_OUTPUT
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuprum

LIMITS = cuprum.Limits(memory=64_000_000, cpu_time=0.5, processes=4)


def judge(program, given, expected):
    """The verdict, and what the program used."""
    argv = [sys.executable, "-I", "-S", program]
    try:
        result = cuprum.run_sync(argv, input=given, limits=LIMITS, timeout=20, max_output=10**6)
    except cuprum.LimitExceeded as error:
        return f"{error.limit} limit", error.result.usage
    except cuprum.CuprumError as error:
        return error.result.outcome.value, error.result.usage
    return "accepted" if result.stdout.strip() == expected else "wrong answer", result.usage


def main(folder, given, expected):
    programs = sorted(Path(folder).glob("*.py"))
    print(f"{'program':20}{'verdict':16}{'CPU s':>8}{'MB':>8}")
    # Without handle_signals, Ctrl-C would not reach the runs in the pool's threads.
    with cuprum.handle_signals(), ThreadPoolExecutor(os.cpu_count()) as pool:
        verdicts = pool.map(lambda program: judge(program, given, expected), programs)
        for program, (verdict, usage) in zip(programs, verdicts, strict=True):
            cpu = "?" if usage.cpu_time is None else f"{usage.cpu_time:.2f}"
            memory = "?" if usage.peak_memory is None else f"{usage.peak_memory / 1e6:.1f}"
            print(f"{program.name:20}{verdict:16}{cpu:>8}{memory:>8}")


if __name__ == "__main__":
    main(*sys.argv[1:])
