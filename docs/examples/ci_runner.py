"""Run a file of shell commands, one a line, 8 at a time and under one budget.

Usage: python ci_runner.py JOBS_FILE [BUDGET_SECONDS [TIMEOUT_SECONDS]]
"""

import sys
from pathlib import Path

from cuprum import Outcome, budget, run_many_sync, shell

HEADINGS = {Outcome.TIMED_OUT: "timed out", Outcome.SKIPPED: "never started"}


def main(jobs_file: Path, allowed: float = 600, timeout: float = 60) -> int:
    lines = jobs_file.read_text(encoding="utf-8-sig").split("\n")
    jobs = [line.strip() for line in lines if line.strip()]
    with budget(allowed):
        batch = run_many_sync(
            [shell(job) for job in jobs],
            limit=8,
            timeout=timeout,
            stop_on_failure=False,
            check=False,
            progress=True,
        )
    print(f"{sum(result.ok for result in batch.results)} of {len(jobs)} passed")
    for job, result in zip(jobs, batch.results, strict=True):
        if not result.ok:
            print(f"{HEADINGS.get(result.outcome, 'failed')}: {job}")
    return 0 if batch.ok else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *map(float, sys.argv[2:])))
