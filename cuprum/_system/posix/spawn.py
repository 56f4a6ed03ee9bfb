"""Starts one process: through glibc's posix_spawn where it can do all we need, else by Popen."""

import fcntl
import subprocess
import sys
from functools import cache, partial
from typing import TYPE_CHECKING

from cuprum._engine.plan import StagePlan
from cuprum._engine.system import Callback, Stdio

if TYPE_CHECKING:
    from cuprum._system.posix.glibc import Spawner


def start(stage: StagePlan, program: str, stdio: Stdio, own_session: bool) -> int:
    """The child has no descriptor but its three streams. Reaping it is up to the caller."""
    spawner = quick_spawner() if own_session else None
    if spawner and (pid := spawner.spawn(stage, program, stdio)):
        return pid
    stdin, stdout, stderr = stdio.for_popen()
    process = subprocess.Popen(
        stage.argv,
        executable=program,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        cwd=stage.cwd,
        env=stage.marked_env(),
        start_new_session=own_session,
        preexec_fn=None if stdio.pty is None else _terminal_taker(),
    )
    process.returncode = 0  # Or Popen's finalizer would reap it.
    return process.pid


@cache
def quick_spawner() -> "Spawner | None":
    if sys.platform != "linux":
        return None
    try:
        from cuprum._system.posix.glibc import Spawner

        return Spawner()
    except (ImportError, AttributeError, OSError):  # No ctypes, or no glibc 2.34.
        return None


def _terminal_taker() -> Callback:
    """This costs a full fork in place of vfork, so only a pseudo-terminal pays it."""
    import termios

    return partial(fcntl.ioctl, 1, termios.TIOCSCTTY, 0)
