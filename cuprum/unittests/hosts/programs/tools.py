"""What the programs share.

Some of it repeats ``support`` and ``in_program``, which these programs cannot import. Some run on a
copy of cuprum that has no tests, some are about what has not been imported yet, and others break
psutil.
"""

import sys
import threading
import time

from cuprum import TimeoutExpired, run, run_sync, shell

# Children that should be stopped would run for 30 s, so this tells "in time" from "never".
GENEROUS = 15

# It leaves both the session and the family, so only a search finds it. It prints its pid.
DAEMON = """(setsid sh -c 'echo $$; exec sleep 30' &)"""

_kept = []


def keep_until_exit(value):
    """Keep it alive as a script's global variable would, until the interpreter shuts down."""
    _kept.append(value)
    return value


def entry_point(way):
    """``run_sync``, or a function like it that awaits ``run`` on an event loop of its own."""
    if way == "blocking":
        return run_sync
    import asyncio

    return lambda *args, **options: asyncio.run(run(*args, **options))


def become(kind):
    """Turn this interpreter into one of the kinds of host that need a different watcher."""
    if kind in ("portable", "frozen and portable"):
        # ``portable`` needs pytest, and would otherwise import it in the middle of a run.
        import pytest

        from cuprum.unittests import portable

        portable.switch_off(pytest.MonkeyPatch())
    if kind in ("frozen", "frozen and portable"):
        sys.frozen = True
    elif kind == "no shell":
        from cuprum._system.posix.watcher import process

        process._SHELL = "/no/such/sh"
    elif kind == "embedded":
        sys.executable = "/bin/false"
    else:
        assert kind in ("usual", "portable"), kind


def adopt_orphans():
    """Become a subreaper, which inherits every orphan among its descendants."""
    import ctypes

    PR_SET_CHILD_SUBREAPER = 36
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def choose_the_next_pid(pid):
    """This works only in a pid namespace of the test's own."""
    with open("/proc/sys/kernel/ns_last_pid", "w") as last:
        last.write(str(pid - 1))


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
