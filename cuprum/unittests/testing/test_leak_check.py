"""``cuprum_no_leaks`` blames a test for what it left, and for nothing else."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from cuprum._system import processes
from cuprum._system.processes.portable import PsutilTable
from cuprum.testing._leaks import no_leaks
from cuprum.unittests.support import linux_only, program


def test_a_session_fixture_may_hold_a_live_process(tmp_path):
    _, suite = program("testing/suite_with_a_server")
    shutil.copy(suite, tmp_path / "test_suite.py")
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
        patch.setattr(processes, "machine", PsutilTable())
        patch.setattr(psutil.Process, "environ", environ)
        patch.setattr(psutil, "pids", list)
        with no_leaks():  # To the check, we ourselves are a stranger that has started meanwhile.
            patch.setattr(psutil, "pids", lambda: [os.getpid()])
    assert asked


@linux_only
def test_an_orphan_in_the_middle_of_exec_is_seen(tmp_path):
    (script := tmp_path / "again").write_text('#!/bin/sh\n[ $1 = 0 ] || exec "$0" $(($1 - 1))\n')
    script.chmod(0o755)
    argv = ["sh", "-c", '"$0" 20000 >/dev/null & echo $!', script]
    for _ in range(60):
        try:
            with pytest.raises(AssertionError, match="left behind: process"), no_leaks(timeout=0):
                orphan = int(subprocess.check_output(argv))
        finally:
            os.kill(orphan, signal.SIGKILL)
