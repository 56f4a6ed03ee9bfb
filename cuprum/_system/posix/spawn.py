"""Finds a stage's program, explains why it cannot run if it cannot, and spawns it.

All of this happens on the caller's thread. ``Popen`` does the spawn and nothing more: the
supervisor reaps the child, through ``tree.py``.
"""

import errno
import fcntl
import os
import stat
import subprocess
import termios
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import Environment, Route, StagePlan
from cuprum._host import native
from cuprum._host.environment import raw_variables, with_changes
from cuprum._host.files import mode_of
from cuprum._host.signals import suppress_system_errors
from cuprum._system.directories import tilde_advice, why_unreachable

_LONGEST_LINUX_ARGUMENT = 32 * os.sysconf("SC_PAGE_SIZE") - 1
"""Linux limits each argument and each variable to this many bytes, apart from their total."""


def locate(program: str, env: Environment) -> str:
    """Return the absolute path of the program, going by the child's own ``PATH``."""
    candidates = _candidates(program, env.get("PATH", os.defpath))
    for candidate in candidates:
        # Only a directory's name may have a slash after it. To ask so is quicker than ``stat``.
        if os.access(candidate, os.X_OK) and not os.access(f"{candidate}/", os.F_OK):
            # Not abspath, which would fold ``link/..`` into the wrong directory.
            return candidate if candidate[0] == "/" else os.path.join(os.getcwd(), candidate)
    raise _why_not(program, candidates)


def _why_not(program: str, candidates: list[str]) -> CannotStart:
    """Return the most helpful error for a program of which no candidate can be run."""
    for candidate in candidates:
        if stat.S_ISREG(mode_of(candidate)):
            reason = f"{candidate!r} is not executable; try `chmod +x`"
            return CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, errno.EACCES, candidate)
    for candidate in filter(mode_of, candidates):
        reason = f"{candidate!r} is not a file"
        return CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, errno.EACCES, candidate)
    if "/" not in program:
        reason = f"{program!r} was not found in PATH"
        if " " in program:
            reason += "; give each argument separately, or use shell()"
    elif why_unreachable(program) == errno.EACCES:
        reason = f"{program!r} is in a directory that may not be entered"
        return CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, errno.EACCES, program)
    else:
        reason = f"{program!r} does not exist"
    reason += tilde_advice(*candidates)
    return CannotStart(SpawnFailure.NOT_FOUND, reason, errno.ENOENT, program)


@lru_cache(256)
def _candidates(program: str, path: str) -> list[str]:
    if "/" in program:
        return [program]
    return [f"{entry or '.'}/{program}" for entry in dict.fromkeys(path.split(":"))]


def check_executable(stage: StagePlan, program: str) -> None:
    """Raise ``CannotStart`` if we can see from the file or the arguments that ``exec`` must fail.

    This is called before a spawn, and also after one has failed, to find a better reason than
    errno.
    """
    _check_size(stage)
    if not stat.S_ISREG(mode_of(program)):  # To open a FIFO or a device could block.
        raise _why_not(program, [program])
    start = b"\0"  # It may be executable without being readable.
    with suppress_system_errors(), native.OwnedFile(program) as file:
        start = file.read(256)
    if start.startswith(b"#!"):
        _check_interpreter(stage, program, start[2:].split(b"\n")[0])
    elif b"\0" not in start:
        reason = f"{program!r} is text that does not start with a #! line"
        if start.startswith(b"\xef\xbb\xbf#!"):
            reason += "; remove its byte-order mark"
        raise CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, errno.ENOEXEC, program)


def _check_interpreter(stage: StagePlan, program: str, line: bytes) -> None:
    """Check the interpreter that a script names. ``line`` is what follows its ``#!``."""
    interpreter = os.fsdecode(line.replace(b"\t", b" ").strip(b" ").split(b" ")[0])
    if "\0" in interpreter:
        return
    if not (mode := mode_of(path := os.path.join(stage.cwd or "", interpreter))):
        reason = f"the #! interpreter {interpreter!r} of {program!r} does not exist"
        if interpreter.endswith("\r"):
            reason += "; the script has Windows line endings"
        raise CannotStart(SpawnFailure.NOT_FOUND, reason, errno.ENOENT, interpreter)
    if not stat.S_ISREG(mode) or not os.access(path, os.X_OK):
        reason = f"the #! interpreter {interpreter!r} of {program!r} is not an executable file"
        raise CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, errno.EACCES, interpreter)


def _check_size(stage: StagePlan) -> None:
    words = [*stage.argv, *(f"{name}={value}" for name, value in stage.env.as_dict().items())]
    sizes = [len(os.fsencode(word)) for word in words]
    too_long = os.uname().sysname == "Linux" and max(sizes) > _LONGEST_LINUX_ARGUMENT
    # Each word also takes a terminating zero and an 8-byte pointer.
    if too_long or sum(sizes) + 9 * len(sizes) > os.sysconf("SC_ARG_MAX") > 0:
        reason = "its arguments or environment are too long; pass the data as input"
        raise CannotStart(SpawnFailure.OTHER, reason, errno.E2BIG, None)


class Spawn:
    """One call of ``Popen``."""

    def __init__(self, stage: StagePlan, program: str, own_session: bool) -> None:
        self._stage = stage
        self._program = program
        self._own_session = own_session
        # The ``Popen`` is allocated here and initialised in ``start``, so that we can read its pid
        # even if its constructor raises.
        self._process: Any = object.__new__(popen_class())

    @property
    def pid(self) -> int | None:
        """The child's pid, or None if ``Popen`` has not got as far as storing it."""
        return getattr(self._process, "pid", None)

    @property
    def exec_failed(self) -> bool:
        """True if the child could not execute its program. ``Popen`` has then reaped the child."""
        return getattr(self._process, "returncode", None) is not None

    def start(self, stdin: int, stdout: int, stderr: int, *passed: int) -> None:
        """Spawn the child. The descriptors in ``passed`` keep their numbers in it."""
        stage = self._stage
        what = {"args": stage.argv, "executable": self._program, "cwd": stage.cwd}
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr, "pass_fds": passed}
        ours = {**what, **streams, "start_new_session": self._own_session}
        if stage.descriptors[1].route is Route.PTY:
            # This makes the pseudo-terminal the child's controlling terminal. A ``preexec_fn``
            # costs a full fork in place of vfork, so other stages have none.
            ours["preexec_fn"] = partial(fcntl.ioctl, 1, termios.TIOCSCTTY, 0)
        if stage.is_subprocess_call:
            _size_pipes(stage, stdin, stdout, stderr)
        inherits = stage.is_subprocess_call and stage.env.inherits
        env = _standard_environment(stage) if inherits else {"env": _encoded(stage.env)}
        self._process.__init__(**{**ours, **stage.popen, **env})


def _size_pipes(stage: StagePlan, *streams: int) -> None:
    """Apply ``pipesize`` to our pipes, since ``Popen`` applies it only to those that it makes."""
    size = stage.popen.get("pipesize")
    if isinstance(size, int) and size > 0 and hasattr(fcntl, "F_SETPIPE_SZ"):
        for connection, end in zip(stage.descriptors.values(), streams, strict=False):
            if connection.route in (Route.FROM_PIPE, Route.SHORT_INPUT, Route.OUTPUT):
                fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, size)


def _standard_environment(stage: StagePlan) -> dict[str, Any]:
    """The arguments of ``Popen`` that give the child what ``env=None`` would, with our changes."""
    # This needs ctypes, for which only those who import ``cuprum.subprocess`` should wait.
    from cuprum._host.c_environment import env_and_preexec_fn

    env, preexec_fn = env_and_preexec_fn(stage.env.changes, stage.popen["preexec_fn"])
    return {"env": env, "preexec_fn": preexec_fn}


def _encoded(env: Environment) -> dict[Any, Any]:
    """Return the child's environment for ``Popen``, as bytes where we can get them cheaply."""
    variables = raw_variables() if env.inherits else None
    return env.as_dict() if variables is None else with_changes(variables, env.changes)


def popen_class() -> type:
    """Return a subclass of the standard ``Popen`` whose finalizer does not reap the child."""
    return _popen_class(subprocess.Popen, os.close)


@lru_cache(1)
def _popen_class(popen: Any, close: object) -> type:
    """Build that class. The arguments are the cache's key, so patching either gives a new class.

    gevent and eventlet replace ``subprocess.Popen`` and ``os.close``. Their versions let other
    greenlets run in the middle of a spawn, and reap children themselves. So if either has been
    replaced, we load a private copy of ``subprocess`` that uses the unpatched calls.
    """
    if getattr(popen, "__module__", None) != "subprocess" or close is not native.os.close:
        module: Any = native.fresh_copy("subprocess")
        module.os = SimpleNamespace(**(vars(os) | vars(native.os)))
        popen = module.Popen
    # ``Popen.__del__`` would reap our child. Any finalizer written in Python could also swallow an
    # exception from a signal handler, so we put a built-in that has no effect in its place.
    return type("Popen", (popen,), {"__del__": object})
