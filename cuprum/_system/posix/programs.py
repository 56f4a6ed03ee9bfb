"""Finds a program, and explains why one cannot be run."""

import errno
import os
import stat

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import Environment, StagePlan
from cuprum._host import native
from cuprum._host.files import mode_of
from cuprum._host.system_errors import suppress_system_errors
from cuprum._system.directories import tilde_advice, why_unreachable

_LONGEST_LINUX_ARGUMENT = 32 * os.sysconf("SC_PAGE_SIZE") - 1


def locate(program: str, env: Environment) -> str:
    candidates = _candidates(program, env.get("PATH", os.defpath))
    for candidate in candidates:
        if os.access(candidate, os.X_OK) and stat.S_ISREG(mode_of(candidate)):
            # Not abspath, which would fold ``link/..`` into the wrong directory.
            return candidate if candidate[0] == "/" else os.path.join(os.getcwd(), candidate)
    raise _why_not(program, candidates)


def _why_not(program: str, candidates: list[str]) -> CannotStart:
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


def _candidates(program: str, path: str) -> list[str]:
    if "/" in program:
        return [program]
    return [f"{entry or '.'}/{program}" for entry in dict.fromkeys(path.split(":"))]


def check_executable(stage: StagePlan, program: str) -> None:
    """Raise what exec would, for the causes that can be seen beforehand."""
    _check_size(stage)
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
    if too_long or sum(sizes) + 9 * len(sizes) > os.sysconf("SC_ARG_MAX") > 0:
        reason = "its arguments or environment are too long; pass the data as input"
        raise CannotStart(SpawnFailure.OTHER, reason, errno.E2BIG, None)
