"""Tools for the programs that tests run, which lie in the ``programs`` folders.

A program must start quickly, so this module imports neither pytest nor ``support``.
"""

import faulthandler
import os
import sys
import time
import warnings

import cuprum
from cuprum._host import threads
from cuprum._run import early_ending

# A blocking wait looks up ten times a second, which would hide a lost wake-up.
NO_WAKE_UP = bool(os.environ.get("CUPRUM_TEST_NO_WAKE_UP"))
# Most runs end early, which would hide a fault in how the supervisor handles the same runs.
NO_EARLY_ENDING = bool(os.environ.get("CUPRUM_TEST_NO_EARLY_ENDING"))
if NO_EARLY_ENDING:
    early_ending.is_available = lambda: False

# Children that should be stopped would run for 30 s, so this tells "in time" from "never".
GENEROUS = 15


def prepare():
    """Every program that runs commands calls this first.

    If the program hangs, it will show where each of its threads is stuck, and exit.
    """
    faulthandler.dump_traceback_later(55, exit=True)
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    if NO_WAKE_UP:
        threads.LONGEST_WAIT = 3600


def entry_point(way):
    """``run_sync`` for "blocking", and for "async" a function that runs ``run`` on asyncio."""
    if way == "blocking":
        return cuprum.run_sync
    import asyncio

    return lambda *args, **options: asyncio.run(cuprum.run(*args, **options))


def eventually(condition):
    deadline = time.monotonic() + GENEROUS
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came about"
        time.sleep(0.005)
    return value


def alive(pid):
    """Like ``support.alive``, but on Linux it saves the time that importing psutil takes."""
    if sys.platform != "linux":
        from cuprum.unittests import support

        return support.alive(pid)
    try:
        with open(f"/proc/{int(pid)}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] not in (b"Z", b"X")
    except (FileNotFoundError, ProcessLookupError):
        return False
