"""However it is written, a real backup leaves the whole new archive or the old one."""

import glob
import gzip
import hashlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from cuprum import PIPE, CuprumError, File, Retry, cmd, run_sync, shell, start
from cuprum.unittests.remote.sides import need
from cuprum.unittests.support import ROOT, disk_full_at, eventually, started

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


# Each way is given the dump's command, and the options of the run that writes the archive.


def as_a_pipeline(dump, request, **options):
    run_sync(dump | cmd("gzip"), **options)


def as_a_shell_line(dump, request, **options):
    run_sync(shell('"$@" | gzip', *dump.argv), **options)


def through_a_writer(dump, request, retry=None, **options):
    """A live process cannot be retried, so its caller has to loop."""
    for tries_left in reversed(range(retry.attempts if retry else 1)):
        try:
            with start(["gzip"], stdin=PIPE, **options) as packer, packer.writer() as file:
                with start(dump, timeout=options["timeout"]) as dumper:
                    return shutil.copyfileobj(dumper.reader(), file)
        except CuprumError:
            if not tries_left:
                raise


def over_ssh(dump, request, **options):
    ssh = request.getfixturevalue("sshd").via()
    run_sync(shell('"$@" | gzip', *dump.argv, via=ssh, cwd=os.getcwd()), **options)


@pytest.fixture(params=["postgres", "sqlite"])
def dump(request):
    """The arguments of a dump, and its last line."""
    if request.param == "postgres":
        return [postgres("pg_dump"), request.getfixturevalue("database")], b"dump complete\n"
    ARCHIVE.parent.mkdir()
    ARCHIVE.write_bytes(b"old")
    with closing(sqlite3.connect("shop.db")) as db, db:
        db.execute("CREATE TABLE users (n, name)")
        db.executemany("INSERT INTO users VALUES (?, 'Zoë')", [(n,) for n in range(ROWS)])
    return [need("sqlite3"), "shop.db", ".dump"], b"COMMIT;\n"


@pytest.mark.parametrize("way", [as_a_pipeline, as_a_shell_line, through_a_writer, over_ssh])
def test_each_way_under_each_fault(request, dump, way):
    argv, last_line = dump
    half = '"$@" | head -c 100000'

    def back_up(script, timeout=60, **options):
        command = cmd("sh", "-c", script, "sh", *argv)
        way(command, request, stdout=File(ARCHIVE, atomic=True), timeout=timeout, **options)

    with pytest.raises(CuprumError, match="code 3"):
        back_up(f"{half}; exit 3")
    with disk_full_at(20_000), pytest.raises(CuprumError, match="could not be written"):
        back_up('exec "$@"')
    with pytest.raises(CuprumError, match="timed out"):
        back_up(f"{half}; sleep 30", timeout=0.5)
    assert (os.listdir(ARCHIVE.parent), ARCHIVE.read_bytes()) == ([ARCHIVE.name], b"old")
    back_up(f'[ -e tried ] && exec "$@"; touch tried; {half}; exit 3', retry=Retry(2, backoff=0))
    text = gzip.decompress(ARCHIVE.read_bytes())
    assert (text.count("Zoë".encode()), text.count(last_line)) == (ROWS, 1)
