"""``cuprum_no_leaks`` blames a test for what it left, and for nothing else."""

import os
import subprocess
import sys

import psutil
import pytest

from cuprum.testing._leaks import no_leaks

SUITE = """
import asyncio, pytest
from cuprum import PIPE, TimeoutExpired, cmd, detach, run, run_sync, start

@pytest.fixture(scope="session")
def server():
    with start(["cat"], stdin=PIPE, on_line=len, idle_timeout=60) as process:
        yield process

def test_talks_to_it(cuprum_no_leaks, server):
    assert server.request_sync("a\\n", timeout=30) == "a"
    assert asyncio.run(server.request("b\\n", timeout=30)) == "b"

def test_runs_beside_it(cuprum_no_leaks, server):
    asyncio.run(run(cmd("true") | cmd("cat")))
    with pytest.raises(TimeoutExpired):
        run_sync(["sleep", 30], timeout=0.05)

def test_a_leak_beside_it_is_still_found(server):
    from cuprum.testing._leaks import no_leaks

    with pytest.raises(AssertionError) as caught, no_leaks(timeout=0.1):
        leaked = detach(["sleep", 30])
    leaked.stop_sync()
    assert f"process {leaked.pid}" in str(caught.value)
    assert f"process {server.pid}" not in str(caught.value)
"""


def test_a_session_fixture_may_hold_a_live_process(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "pytest.ini").touch()  # Or a configuration in a folder above would apply.
    argv = [sys.executable, "-m", "pytest", "-p", "_cuprum_pytest", "--basetemp", "tmp"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "3 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("error", [OSError, SystemError])
def test_a_process_whose_environment_cannot_be_read_is_no_error(monkeypatch, error):
    """psutil raises these on macOS, for processes that have nothing to do with the test."""
    asked = []

    def environ(process):
        asked.append(process)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "environ", environ)
        patch.setattr(psutil, "pids", list)
        with no_leaks():  # To the check, we ourselves are a stranger that has started meanwhile.
            patch.setattr(psutil, "pids", lambda: [os.getpid()])
    assert asked
