"""Starts one process through ``Popen``, on the caller's thread. Reaping it is left to us."""

import fcntl
import os
import subprocess
import sys
import termios
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from cuprum._engine.plan import Environment, Route, StagePlan
from cuprum._host import native

# CPython's ``os.environ`` keeps its variables here, as the bytes that a child is given.
_RAW_VARIABLES: dict[bytes, bytes] = sys.modules["posix"].environ
_STANDARD_ENVIRON = (
    os.environ if any(v is _RAW_VARIABLES for v in vars(os.environ).values()) else None
)


class Spawn:
    """One call of ``Popen``."""

    def __init__(self, stage: StagePlan, program: str, own_session: bool) -> None:
        self._stage = stage
        self._program = program
        self._own_session = own_session
        # It is made in two steps, so that we can read its pid even if its constructor raises.
        self._process: Any = object.__new__(popen_class())

    @property
    def pid(self) -> int | None:
        return getattr(self._process, "pid", None)

    @property
    def exec_failed(self) -> bool:
        """If so, ``Popen`` has reaped the child."""
        return getattr(self._process, "returncode", None) is not None

    def start(self, stdin: int, stdout: int, stderr: int, *passed: int) -> None:
        """The descriptors in ``passed`` keep their numbers in the child."""
        stage = self._stage
        on_pty = stage.descriptors[1].route is Route.PTY
        ours = {
            "args": stage.argv,
            "executable": self._program,
            "stdin": stdin,
            "stdout": stdout,
            "stderr": stderr,
            "pass_fds": passed,
            "cwd": stage.cwd,
            "start_new_session": self._own_session,
            # This costs a full fork in place of vfork, so only a pseudo-terminal pays it.
            "preexec_fn": partial(fcntl.ioctl, 1, termios.TIOCSCTTY, 0) if on_pty else None,
        }
        if stage.standard:
            self._size_pipes(stdin, stdout, stderr)
        inherits = stage.standard and stage.env.inherits
        env = _standard_environment(stage) if inherits else {"env": _encoded(stage.env)}
        self._process.__init__(**{**ours, **stage.popen, **env})

    def _size_pipes(self, *streams: int) -> None:
        """``Popen`` applies ``pipesize`` only to the pipes that it makes itself."""
        size = self._stage.popen.get("pipesize")
        if isinstance(size, int) and size > 0 and hasattr(fcntl, "F_SETPIPE_SZ"):
            for number, end in enumerate(streams):
                if self._stage.descriptors[number].route in (Route.FROM_PIPE, Route.OUTPUT):
                    fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, size)


def _standard_environment(stage: StagePlan) -> dict[str, Any]:
    """The arguments of ``Popen`` that give the child what ``env=None`` would, with our changes."""
    # This needs ctypes, for which only those who import ``cuprum.subprocess`` should wait.
    from cuprum._host.c_environment import env_and_preexec_fn

    env, preexec_fn = env_and_preexec_fn(stage.env.changes, stage.popen["preexec_fn"])
    return {"env": env, "preexec_fn": preexec_fn}


def _encoded(env: Environment) -> dict[Any, Any]:
    """To decode our variables, only for ``Popen`` to encode them again, is a tenth of a spawn."""
    if not env.inherits or os.environ is not _STANDARD_ENVIRON:  # A test may have replaced it.
        return env.as_dict()
    variables = _RAW_VARIABLES.copy()
    for name, value in env.changes.items():
        if value is None:
            variables.pop(os.fsencode(name), None)
        else:
            variables[os.fsencode(name)] = os.fsencode(value)
    return variables


def popen_class() -> type:
    return _popen_class(subprocess.Popen, os.close)


@lru_cache(1)
def _popen_class(popen: Any, close: object) -> type:
    """The standard ``Popen``, given what ``subprocess.Popen`` and ``os.close`` are now.

    Those of gevent and eventlet let other greenlets run in the middle of a spawn, and reap for
    themselves.
    """
    if getattr(popen, "__module__", None) != "subprocess" or close is not native.os.close:
        module: Any = native.fresh_copy("subprocess")
        module.os = SimpleNamespace(**(vars(os) | vars(native.os)))
        popen = module.Popen
    # Its finalizer would reap our child. One written in Python could also swallow an exception
    # from a signal handler, so its place is taken by a built-in that has no effect.
    return type("Popen", (popen,), {"__del__": object})
