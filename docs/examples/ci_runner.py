"""Run jobs, 8 at a time, with labelled live output, and write what came of each to report.json.

Each line of the file is ``name: script``, or ``name < earlier jobs that it needs: script``.

Usage: python ci_runner.py JOBS_FILE [TIMEOUT_SECONDS]
"""

import json
import sys
from pathlib import Path

from cuprum import STDOUT, Job, Result, Retry, cmd, handle_signals, run_many_sync

# A plain shell would report only how the last command of a script ended.
BASH = cmd("bash", "-eo", "pipefail", "-c")
REPORT = Path("report.json")


def read_jobs(jobs_file: Path) -> list[Job]:
    jobs: dict[str, Job] = {}
    for line in filter(str.strip, jobs_file.read_text(encoding="utf-8-sig").split("\n")):
        heading, _, script = map(str.strip, line.partition(":"))
        name, _, needs = map(str.strip, heading.partition("<"))
        if name in jobs or not script or not jobs.keys() >= set(needs.split()):
            sys.exit(f"a job needs a new name, a script, and only jobs above it: {line}")
        jobs[name] = Job(BASH(script), label=name, after=[jobs[each] for each in needs.split()])
    return list(jobs.values())


def announce(index: int, result: Result) -> None:
    print(result.error or f"{result.label}: {result.outcome.value}", flush=True)


def main(jobs_file: Path, timeout: float = 600) -> int:
    REPORT.unlink(missing_ok=True)  # If we are interrupted, an old one must not pass for ours.
    # On Ctrl-C or SIGTERM, every job gets that signal and time to tidy up, and is then announced.
    with handle_signals():
        batch = run_many_sync(
            read_jobs(jobs_file),
            limit=8,
            timeout=timeout,
            retry=Retry(3, backoff=0.5),
            echo=True,
            stderr=STDOUT,
            on_result=announce,
            stop_on_failure=False,
            check=False,
        )
    REPORT.write_text(json.dumps([each.to_dict() for each in batch.results], indent=2))
    return 0 if batch.ok else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *map(float, sys.argv[2:])))
