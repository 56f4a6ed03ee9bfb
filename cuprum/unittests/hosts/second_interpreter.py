"""Runs a test's code in an interpreter of its own, where it may hang or do harm."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from cuprum.unittests.support import GENEROUS, imports_for

# After this long, the interpreter shows where each of its threads is stuck, and exits.
PATIENCE = 45

_WATCHDOG = f"""
import faulthandler, os, signal, sys, time, warnings
faulthandler.dump_traceback_later({PATIENCE}, exit=True)
warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
GENEROUS = {GENEROUS}
"""

# These are not taken from ``support``, which imports pytest and psutil. Some tests are about what
# has not been imported yet, and others break psutil.
_TOOLS = '''
import subprocess, threading

# It leaves both the session and the family, so only a search finds it. It prints its pid.
DAEMON = """(setsid sh -c 'echo $$; exec sleep 30' &)"""

def alive(pid):
    if sys.platform != "linux":
        from cuprum.unittests import support
        return support.alive(pid)
    try:
        with open(f"/proc/{int(pid)}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] not in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return False

def eventually(condition):
    deadline = time.monotonic() + GENEROUS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came about"
        time.sleep(0.005)
    return value

def has_children():
    return bool(children())

def children():
    """Zombies count. The watcher does not: it is the child of a thread of our own."""
    if sys.platform != "linux":
        import psutil
        return [p.pid for p in psutil.Process().children() if "cuprum-watcher" not in p.cmdline()]
    pids = []
    for thread in threading.enumerate():
        if not isinstance(thread, threading._DummyThread):
            with open(f"/proc/self/task/{thread.native_id}/children") as children:
                pids += children.read().split()
    return [*map(int, pids)]

def timed_out(call, script, got_going=lambda error: error.result.stdout_bytes, **options):
    """The error of a script that times out, with more time if a busy machine needs it."""
    for timeout in (0.25, 1, 4, GENEROUS):
        began = time.monotonic()
        try:
            call(shell(script), timeout=timeout, **options)
        except TimeoutExpired as error:
            assert time.monotonic() - began < timeout + GENEROUS, "it did not end in time"
            if got_going(error):
                return error
        else:
            raise AssertionError("it did not time out")
    raise AssertionError("the script never got going")
'''


def in_host(*pieces, args=(), before_import="", under=()):
    """The words that the pieces of code print. They must end well, with nothing on stderr."""
    body = "\n".join(map(textwrap.dedent, [_TOOLS, *pieces]))
    code = "\n".join([_WATCHDOG, textwrap.dedent(before_import), imports_for(body), body])
    done = subprocess.run(
        [*under, sys.executable, "-c", code, *map(str, args)],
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
