"""``cuprum_no_leaks`` blames a test for what it left, and for nothing else."""

import os
import shutil
import subprocess
import sys

import psutil
import pytest

from cuprum.testing._leaks import no_leaks
from cuprum.unittests.support import program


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
        patch.setattr(psutil.Process, "environ", environ)
        patch.setattr(psutil, "pids", list)
        with no_leaks():  # To the check, we ourselves are a stranger that has started meanwhile.
            patch.setattr(psutil, "pids", lambda: [os.getpid()])
    assert asked
