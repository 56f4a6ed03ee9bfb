"""Finds a program, and explains why one cannot be run."""

import errno
import os
from collections.abc import Mapping
from functools import lru_cache
from itertools import compress, repeat

from cuprum._engine.plan import StagePlan
from cuprum._engine.system import CannotStart, Obstacle

_LONGEST_LINUX_ARGUMENT = 32 * os.sysconf("SC_PAGE_SIZE") - 1


def locate(program: str, env: Mapping[str, str]) -> str:
    candidates = _candidates(program, env.get("PATH", os.defpath))
    for candidate in compress(candidates, map(os.access, candidates, repeat(os.X_OK))):
        if os.path.isfile(candidate):
            # Not abspath, which would fold ``link/..`` into the wrong directory.
            return candidate if candidate[0] == "/" else os.path.join(os.getcwd(), candidate)
    for candidate in candidates:
        if os.path.isfile(candidate):
            reason = f"{candidate!r} is not executable; try `chmod +x`"
            raise CannotStart(Obstacle.NOT_EXECUTABLE, reason, errno.EACCES, candidate)
    if "/" not in program:
        reason = f"{program!r} was not found in PATH"
        if " " in program:
            reason += "; give each argument separately, or use shell()"
    elif os.path.exists(program):
        raise CannotStart(
            Obstacle.NOT_EXECUTABLE, f"{program!r} is not a file", errno.EACCES, program
        )
    else:
        reason = f"{program!r} does not exist"
    raise CannotStart(Obstacle.NOT_FOUND, reason, errno.ENOENT, program)


@lru_cache(256)
def _candidates(program: str, path: str) -> list[str]:
    if "/" in program:
        return [program]
    return [f"{entry or '.'}/{program}" for entry in dict.fromkeys(path.split(":"))]


def check_executable(stage: StagePlan, program: str) -> None:
    """Raise what exec would, for the causes that can be seen beforehand."""
    _check_size(stage)
    try:
        with open(program, "rb") as file:
            start = file.read(256)
    except OSError:
        return  # It may be executable without being readable.
    if start.startswith(b"#!"):
        _check_interpreter(stage, program, start[2:].split(b"\n")[0])
    elif b"\0" not in start:
        reason = f"{program!r} is text that does not start with a #! line"
        if start.startswith(b"\xef\xbb\xbf#!"):
            reason += "; remove its byte-order mark"
        raise CannotStart(Obstacle.NOT_EXECUTABLE, reason, errno.ENOEXEC, program)


def _check_interpreter(stage: StagePlan, program: str, line: bytes) -> None:
    interpreter = os.fsdecode(line.replace(b"\t", b" ").strip(b" ").split(b" ")[0])
    if "\0" not in interpreter and not os.path.exists(os.path.join(stage.cwd or "", interpreter)):
        reason = f"the #! interpreter {interpreter!r} of {program!r} does not exist"
        if interpreter.endswith("\r"):
            reason += "; the script has Windows line endings"
        raise CannotStart(Obstacle.NOT_FOUND, reason, errno.ENOENT, interpreter)


def _check_size(stage: StagePlan) -> None:
    words = [*stage.argv, *(f"{name}={value}" for name, value in stage.marked_env().items())]
    sizes = [len(os.fsencode(word)) for word in words]
    too_long = os.uname().sysname == "Linux" and max(sizes) > _LONGEST_LINUX_ARGUMENT
    if too_long or sum(sizes) + 9 * len(sizes) > os.sysconf("SC_ARG_MAX") > 0:
        reason = "its arguments or environment are too long; pass the data as input"
        raise CannotStart(Obstacle.OTHER, reason, errno.E2BIG, None)
