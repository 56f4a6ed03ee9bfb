"""The programs in docs/examples, run as their users would run them."""

import asyncio
import gzip
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

import cuprum
from cuprum.unittests.support import ROOT

EXAMPLES = ROOT / "docs" / "examples"


def example(name, *args, **options):
    argv = [sys.executable, EXAMPLES / f"{name}.py", *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120, **options)


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def data(tmp_path):
    (directory := tmp_path / "my données").mkdir()
    (directory / "a file").write_bytes(os.urandom(100_000))
    return directory


def test_quickstart(data, tmp_path):
    # It may use only what every POSIX system has. macOS had no sha256sum before version 15.
    for name in ("tar", "gzip", "sleep"):
        (tmp_path / name).symlink_to(shutil.which(name))
    archive = subprocess.check_output("tar cf - . | gzip -n", shell=True, cwd=data)
    output = example("quickstart", data, env=os.environ | {"PATH": str(tmp_path)}).stdout
    assert hashlib.sha256(archive).hexdigest() in output
    for words in (
        "'step 1 done\\n'",
        "was killed 0.5s later",
        "| waiting for lock",
        "survivors: []",
    ):
        assert words in output


def test_ci_runner(tmp_path):
    jobs = [f"echo {n}" for n in range(178)] + ["exit 3"] + [f"sleep 30 #{n}" for n in range(21)]
    (tmp_path / "jobs").write_text("\ufeff" + "\r\n".join(jobs) + "\r\n\r\n", newline="")
    done = example("ci_runner", tmp_path / "jobs", 6)
    assert done.stdout.splitlines() == [
        "178 of 200 passed",
        "failed: exit 3",
        *(f"timed out: sleep 30 #{n}" for n in range(8)),
        *(f"never started: sleep 30 #{n}" for n in range(8, 21)),
    ]
    assert done.returncode == 1 and "187/200" in done.stderr


def test_agent_shell():
    done = example("agent_shell", "seq 10000; exit 3", input="y\n")
    assert "1\n2\n" in done.stdout and done.stdout.endswith("10000\n[exit code 3]\n")
    assert "[44894 bytes omitted]" in done.stdout and done.stderr.count("|") == 10000
    assert example("agent_shell", "echo ran", input="n\n").stdout.endswith("[refused]\n")


def test_agent_shell_with_a_slow_approval_and_a_stuck_command():
    async def slowly(script):
        await asyncio.sleep(2)
        return True

    async def main():
        with cuprum.budget(1.9) as turn:
            return await tool("echo a; sleep 30", turn, slowly, lines.append, idle_timeout=0.3)

    tool, lines = load("agent_shell").shell_tool, []
    assert (asyncio.run(main()), lines) == ("a\n[stopped: idle limit of 0.3s]", ["a"])


def test_backup(data, tmp_path, monkeypatch):
    archive = tmp_path / "out" / "my backup.tgz"
    archive.parent.mkdir()
    assert example("backup", data, archive).returncode == 0
    with tarfile.open(archive) as packed:
        assert packed.extractfile("./a file").read() == (data / "a file").read_bytes()
    good = archive.read_bytes()

    (tar := tmp_path / "tar").write_text("#!/bin/sh\necho half; echo read error >&2; exit 2")
    tar.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "| read error" in example("backup", data, archive).stderr
    tar.write_text("#!/bin/sh\necho half; sleep 30")
    with pytest.raises(cuprum.TimeoutExpired):
        load("backup").backup(data, archive, timeout=0.3)
    assert archive.read_bytes() == good and gzip.decompress(good)
    assert os.listdir(archive.parent) == [archive.name]


def test_server_fixture(tmp_path):
    argv = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        EXAMPLES / "server_fixture.py",
    ]
    argv += ["--basetemp", tmp_path / "inner"]
    assert "1 passed" in subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout
