"""Unpack a git revision as a release, check it, and make it the current one.

Usage: python deploy.py REPOSITORY REVISION SITE [--dry-run]
"""

import argparse
import sys
from pathlib import Path

from cuprum import CuprumError, Retry, budget, cmd, handle_signals, run_sync, scope


def deploy(repository: Path, revision: str, site: Path) -> None:
    release = site / "releases" / revision.replace("/", "-")
    run_sync(cmd("mkdir", "-p", release))
    export = cmd("git", "-C", repository, "archive", "--end-of-options", revision)
    run_sync(export | cmd("tar", "xf", "-", "-C", release))
    run_sync(cmd(release / "smoke-test", cwd=release), retry=Retry(3, backoff=0.2))
    run_sync(cmd("ln", "-sfn", release, site / "current"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("repository", "revision", "site"):
        parser.add_argument(name)
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")
    given = parser.parse_args()
    try:
        with handle_signals(), budget(900), scope(timeout=300, trace=True, dry_run=given.dry_run):
            deploy(Path(given.repository), given.revision, Path(given.site).absolute())
    except CuprumError as error:
        sys.exit(f"deploy failed: {error}")
