"""Finds a stage's program, for a launch.

A relative path is found from the caller's directory. A shell and ``subprocess`` would look from the
stage's own, so where that makes a difference, the caller is told.
"""

import os
import sys
import warnings

from cuprum._engine.plan import StagePlan
from cuprum._engine.system import CannotStart, System
from cuprum._host.interrupts import ignoring, status_of

_RULE = "a relative path is found from the caller's directory, not from cwd"


def find_program(system: System, stage: StagePlan) -> str:
    other = _found_from_cwd(system, stage)
    try:
        program = system.locate(stage.argv[0], stage.env)
    except CannotStart as error:
        if other is None:
            raise
        reason = f"{error}; {_tidy(other)!r} does exist, but {_RULE}"
        raise CannotStart(error.obstacle, reason, error.errno, error.path) from None
    if other is not None and _differ(program, other):
        text = f"running {_tidy(program)!r} and not {_tidy(other)!r}: {_RULE}; give a full path"
        warnings.warn(stage.mask(text), stacklevel=_callers_level())
    return program


def _found_from_cwd(system: System, stage: StagePlan) -> str | None:
    name, cwd, env = stage.argv[0], stage.cwd, stage.env
    if cwd is None or os.path.isabs(name):
        return None
    if os.path.dirname(name):
        name = os.path.join(cwd, name)
    else:
        entries = env.get("PATH", os.defpath).split(":")
        if sys.platform == "win32" or all(map(os.path.isabs, entries)):
            return None
        env = {"PATH": ":".join(os.path.join(cwd, entry) for entry in entries)}
    with ignoring(CannotStart):
        return system.locate(name, env)
    return None


def _differ(one: str, other: str) -> bool:
    first, second = status_of(one), status_of(other)
    return first is not None and second is not None and not os.path.samestat(first, second)


def _tidy(path: str) -> str:
    """Unlike ``normpath``, this keeps ``link/..``."""
    return path.replace("/./", "/")


def _callers_level() -> int:
    """Python shows a warning once for each line that it points at, so that has to be the user's."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("cuprum._"):
        level, frame = level + 1, frame.f_back
    return level
