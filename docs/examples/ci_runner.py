"""Run jobs, 8 at a time, with labelled live output. Each line of the file is ``name: script``.

Usage: python ci_runner.py JOBS_FILE [TIMEOUT_SECONDS]
"""

import sys
from pathlib import Path

from cuprum import STDOUT, Job, Result, Retry, handle_signals, run_many_sync, shell


def report(index: int, result: Result) -> None:
    print(f"{result.label}: {result.outcome.value}, attempt {len(result.earlier) + 1}", flush=True)


def main(jobs_file: Path, timeout: float = 600) -> int:
    lines = jobs_file.read_text(encoding="utf-8-sig").split("\n")
    entries = [line.partition(":") for line in lines if line.strip()]
    # On Ctrl-C or SIGTERM, every job gets that signal and time to tidy up, and is then reported.
    with handle_signals():
        batch = run_many_sync(
            [Job(shell(script), label=name.strip()) for name, _, script in entries],
            limit=8,
            timeout=timeout,
            retry=Retry(3, backoff=0.5),
            echo=True,
            stderr=STDOUT,
            on_result=report,
            stop_on_failure=False,
            check=False,
        )
    return 0 if batch.ok else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *map(float, sys.argv[2:])))
