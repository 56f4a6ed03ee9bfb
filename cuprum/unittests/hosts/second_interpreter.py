"""Runs a program in an interpreter of its own, where it may hang or do harm."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from cuprum.unittests.hosts.programs.before_import import PATIENCE, start_watchdog
from cuprum.unittests.support import GENEROUS, NO_WAKE_UP, imports_for

_RUNNER = Path(__file__).with_name("runner.py")


def program_argv(program, *args, before_import=None, watchdog=False):
    """The command line of an interpreter that calls ``program(*args)``.

    The program is a function in ``programs``, and ``before_import`` is one in
    ``programs.before_import``. Each argument is a literal, or a path, which arrives as a string.
    """
    module = program.__module__.rpartition(".")[2]
    args = [os.fspath(each) if isinstance(each, Path) else each for each in args]
    preparations = [step.__name__ for step in (watchdog and start_watchdog, before_import) if step]
    request = (module, program.__name__, args, preparations, NO_WAKE_UP)
    return [sys.executable, os.fspath(_RUNNER), repr(request)]


def run_function(program, *args, before_import=None, watchdog=True, under=(), cwd=None):
    """The words that the program prints. It must end well, with nothing on stderr."""
    argv = program_argv(program, *args, before_import=before_import, watchdog=watchdog)
    return _words_from([*under, *argv], cwd)


def in_host(*pieces, args=(), before_import="", under=()):
    """Like ``run_function``, for a few lines of code. The names that they use are imported."""
    body = "\n".join(map(textwrap.dedent, pieces))
    lines = [
        "import os, signal, sys, time, warnings",
        f"sys.path.insert(0, {os.fspath(_RUNNER.parent)!r})",
        "from programs.before_import import start_watchdog; del sys.path[0]; start_watchdog()",
        textwrap.dedent(before_import),
        imports_for(body),
        "import subprocess, threading",
        "from programs.tools import DAEMON, GENEROUS, alive, children, eventually",
        "from programs.tools import has_children, timed_out",
        body,
    ]
    return _words_from([*under, sys.executable, "-c", "\n".join(lines), *map(str, args)])


def _words_from(argv, cwd=None):
    done = subprocess.run(
        argv,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE + GENEROUS,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"{done.stdout}\n{done.stderr}"
    return done.stdout.split()


def permitted(*wrapper):
    """A command that runs another, for ``under``. The test is skipped if it does not work here."""
    if shutil.which(wrapper[0]) is None:
        pytest.skip(f"needs {wrapper[0]}")
    trial = subprocess.run([*wrapper, "true"], capture_output=True, text=True, timeout=GENEROUS)
    if trial.returncode:
        pytest.skip(f"{wrapper[0]} is not permitted here: {trial.stderr.strip()}")
    return wrapper


def own_pid_namespace(*wrapper):
    """It has its own ``/proc``, and all in it die with its first process."""
    user = ["--map-root-user"] if os.geteuid() else []
    return permitted("unshare", *user, "--pid", "--fork", "--kill-child", "--mount-proc", *wrapper)
