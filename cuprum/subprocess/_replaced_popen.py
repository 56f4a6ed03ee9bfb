"""Lets a timeout end the whole tree even when something has been put in place of ``Popen``.

A library's wrapper and a test's fake look alike, so we do not try to tell them apart. The standard
function calls the replacement as it would without cuprum, and we step in only if a real process is
started. ``_keeping_real_processes`` in ``_patches.py`` chooses among the three functions here.
"""

import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from subprocess import TimeoutExpired
from types import new_class
from typing import Any, cast

from cuprum._options.checks import nanoseconds
from cuprum._results.errors import CuprumError
from cuprum._run.run import Run
from cuprum._run.waiting import drive_to_the_end
from cuprum.subprocess._popen import popen_extending
from cuprum.subprocess._running import PopenArguments, StandardCall


def with_ours_beneath(subclass: type, ours: type) -> Any:
    """A class like ``subclass``, whose ``super()`` reaches ``ours`` before the standard class."""
    # ``issubclass`` would not do, since our class claims every ``Popen`` as its own.
    if ours in subclass.__mro__:
        return subclass
    return new_class(subclass.__name__, (subclass, ours))


def run_by_the_engine(
    subclass: type, base: type, input: Any, timeout: float | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Make an instance of a ``Popen`` subclass, and have the engine run its process to the end.

    The subclass must not override the methods that spawn or wait. The engine starts the process,
    with the arguments that the subclass passes to ``super().__init__``. The standard function then
    finds that the process has ended, and only collects its results.
    """
    started: list[Run] = []

    class Supervised(popen_extending(base)):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            call = StandardCall(given := PopenArguments(*args, **kwargs), input, timeout, Run)
            run = cast(Run, call.call)  # A dry run never gets here, and there are no retries.
            started.append(run)
            with suppress(CuprumError):
                drive_to_the_end(run, run.until_spawned())
            if run.result is not None:
                call.completed()  # This raises the standard error for a failed start.
            self.args, self.pid, self.returncode = given.args, run.state.stages[0].pid, None
            self.stdin = self.stdout = self.stderr = None

            def wait(timeout: float | None = None) -> Any:
                if self.returncode is None:
                    steps = run.until_result(run.deadline(nanoseconds("timeout", timeout)))
                    if (result := drive_to_the_end(run, steps)) is None:
                        raise TimeoutExpired(given.args, timeout or 0)
                    # ``completed`` raises after a timeout, which a later ``poll`` must not repeat.
                    self.returncode = result.returncode
                    done = call.completed()
                    self.communicate = lambda *_, **__: (done.stdout, done.stderr)
                    self.returncode = done.returncode
                return self.returncode

            # The standard methods would reap the child, which is the engine's to do.
            self.wait, self.poll = wait, lambda: wait() if run.is_done else None

    try:
        process = with_ours_beneath(subclass, Supervised)(*args, **kwargs)
        # Nothing was started through us if the subclass is a fake, or if its constructor calls the
        # standard class by name and not through ``super()``.
        if started:
            process.wait()
        return process
    finally:
        # The subclass may have raised after the spawn.
        for run in started:
            if run.result is None:
                run.stop()
                drive_to_the_end(run, run.until_stopped())


def with_kill_of_the_tree(
    wrapper: Callable[..., Any], is_real: Callable[[Any], bool], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a replacement that is no subclass of ``Popen``, such as a function or a mock.

    If it returns a real ``Popen``, make that object's ``kill`` reach the whole tree. We had no part
    in the spawn, so the processes carry no mark in their environment, and are found by parentage
    alone. On Windows we do nothing, since it is too late to put the child in a Job Object.
    """
    if sys.platform == "win32":
        return wrapper(*args, **kwargs)
    from cuprum._system.posix.descendants import Descendants

    descendants = Descendants()
    process = wrapper(*args, **kwargs)
    if is_real(process):
        descendants.follow(process.pid)
        kill = process.kill
        process.kill = lambda: descendants.signal(signal.SIGKILL, kill, process.poll() is not None)
    return process
