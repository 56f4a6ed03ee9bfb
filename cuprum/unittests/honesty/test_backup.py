"""The manual's backup, on a real pg_dump, leaves the whole new archive or the old one."""

import glob
import gzip
import hashlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from cuprum import cmd, run_sync, start
from cuprum.unittests.support import ROOT, eventually, started

# Debian keeps the server's programs out of PATH.
INITDB = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
pytestmark = pytest.mark.skipif(INITDB is None, reason="needs PostgreSQL's server and pg_dump")

ROWS = 20_000
ARCHIVE = Path("my backups/shop.gz")


def postgres(name):
    return Path(INITDB).resolve().with_name(name)


@pytest.fixture
def database(monkeypatch):
    """A server of the test's own, which listens only on a socket in its own directory."""
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with tempfile.TemporaryDirectory() as home:
        if user:
            shutil.chown(home, user)
        initdb = cmd(postgres("initdb"), "-NA", "trust", "-U", "test", "-E", "UTF8", "data")
        run_sync(initdb, cwd=home, user=user)
        server = cmd(
            postgres("postgres"), "-F", "-D", "data", "-k", home, "-c", "listen_addresses="
        )
        with start(server, cwd=home, user=user, timeout=600, stop_signal=2) as process:
            process.ready_sync(line="ready to accept", timeout=60)
            monkeypatch.setenv("PATH", f"{os.getcwd()}:{postgres('x').parent}:{os.environ['PATH']}")
            name = f"host={home} user=test dbname=postgres"
            columns = r"n, 'Zoë', 'zoe.' || n || '@example.org' AS a, E'to\nme@example.org' AS b"
            table = f"CREATE TABLE users AS SELECT {columns} FROM generate_series(1, {ROWS}) n"
            run_sync(["psql", name, "-c", table])
            ARCHIVE.parent.mkdir()
            ARCHIVE.write_bytes(b"old")
            yield name


def backup(*args):
    return [sys.executable, ROOT / "docs/examples/backup.py", args[0], ARCHIVE, *args[1:]]


def attempt(*args):
    return subprocess.run(backup(*args), capture_output=True, text=True, timeout=120)


def stand_in(name, script):
    """``$real`` is the program that it stands in for."""
    Path(name).unlink(missing_ok=True)
    Path(name).write_text(f"#!/bin/bash\nreal={shutil.which(name)}\n{script}")
    Path(name).chmod(0o755)


def is_new():
    """It fails unless the archive is whole, and alone in its directory."""
    eventually(lambda: os.listdir(ARCHIVE.parent) == [ARCHIVE.name])
    if ARCHIVE.read_bytes() == b"old":
        return False
    dump = gzip.decompress(ARCHIVE.read_bytes()).decode()
    row = "\tZoë\tredacted@example.invalid\tto\\nredacted@example.invalid\n"
    assert (dump.count(row), dump.count("PostgreSQL database dump complete")) == (ROWS, 1)
    return True


def test_a_failure_a_broken_pipe_a_timeout_and_a_retry(database):
    assert "does not exist" in attempt(f"{database} dbname=missing").stderr and not is_new()
    stand_in("pg_dump", 'set -o pipefail; $real "$@" | head -c 100000')
    assert "code 141" in attempt(database).stderr and not is_new()
    stand_in("pg_dump", '$real "$@" | head -c 100000; sleep 30')
    assert "timed out" in attempt(database, "0.4").stderr and not is_new()
    os.remove("pg_dump")
    stand_in("gzip", "[ -e tried ] && exec $real; touch tried; head -c 100000 | $real; exit 1")
    digest = attempt(database).stdout
    assert is_new() and digest == f"{hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()}\n"


@pytest.mark.parametrize(
    "kills", [5, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_sigkill_of_the_host_at_random_moments(database, kills):
    began = time.monotonic()
    assert attempt(database).returncode == 0 and is_new()
    duration, rng, outcomes = time.monotonic() - began, random.Random(kills), []
    for _ in range(kills):
        ARCHIVE.write_bytes(b"old")
        with started(backup(database)):
            time.sleep(rng.uniform(0, 1.2 * duration))
        outcomes.append(is_new())
    assert kills < 100 or set(outcomes) == {True, False}
