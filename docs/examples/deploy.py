"""Deploy a git revision to several hosts at once, and migrate the database on the first.

Usage: DATABASE_URL=... python deploy.py REVISION CONFIG SITE HOST... [--dry-run]
"""

import argparse
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from cuprum import CuprumError, Job, Secret, Via, cmd, handle_signals, run_many_sync, scope, shell


def deploy(revision: str, config: Path, site: str, hosts: list[str], database: Secret) -> None:
    release = f"{site}/releases/{revision.replace('/', '-')}"
    export = cmd("git", "archive", "--end-of-options", revision)
    with ExitStack() as stack:
        # Nothing is changed anywhere unless every host can be reached.
        webs = {host: stack.enter_context(Via.ssh(host).connect()) for host in hosts}
        prepared = []
        for host, web in webs.items():
            unpack = shell('mkdir -p "$1" && tar -xf - -C "$1"', release, via=web)
            upload = Job(export | unpack, label=host)
            configure = web.then(Via.sudo()).write_file(f"{release}/app.conf", mode=0o644)
            prepared += [upload, Job(configure, stdin=config, label=host, after=[upload])]
        as_app = webs[hosts[0]].then(Via.sudo("app"))
        migrate = cmd("./migrate", cwd=release, env={"DATABASE_URL": database}, via=as_app)
        migration = Job(migrate, label="migration", timeout=1800, after=prepared)
        switch = cmd("ln", "-sfn", release, f"{site}/current")
        switches = [Job(switch, via=webs[host], label=host, after=[migration]) for host in hosts]
        run_many_sync([*prepared, migration, *switches], limit=len(hosts), echo=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("revision")
    parser.add_argument("config", type=Path)
    parser.add_argument("site", help="an absolute path on the hosts")
    parser.add_argument("hosts", nargs="+")
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")
    given = parser.parse_args()
    database = Secret(os.environ["DATABASE_URL"])
    try:
        with handle_signals(), scope(timeout=300, dry_run=given.dry_run):
            deploy(given.revision, given.config, given.site, given.hosts, database)
    except CuprumError as error:
        sys.exit(f"deploy failed: {error}")
