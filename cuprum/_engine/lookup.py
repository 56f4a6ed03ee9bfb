"""Finds a stage's program, for a launch. A relative path goes as it would after ``cd``."""

import os
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress

from cuprum._engine.plan import StagePlan
from cuprum._engine.system import CannotStart, System
from cuprum._host.interrupts import mode_of


def find_program(system: System, stage: StagePlan, thoroughly: bool) -> str:
    """The path to run. If the stage cannot start, this raises why, as far as that can be told."""
    try:
        system.check_spawnable(stage, "", False)
    except CannotStart as error:
        if stage.given_cwd is not None and stat.S_ISDIR(mode_of(stage.given_cwd)):
            rule = "a relative cwd starts from the cwd of its run or scope"
            raise _with_hint(error, os.path.abspath(stage.given_cwd), rule) from None
        raise
    try:
        program = system.locate(*seen_from(stage.cwd, stage.argv[0], stage.env))
    except CannotStart as error:
        with suppress(CannotStart):
            ours = system.locate(stage.argv[0], stage.env)
            error = _with_hint(error, ours, "a relative path is found from cwd")
        raise error from None
    system.check_spawnable(stage, program, thoroughly)
    return program


def seen_from(cwd: str | None, name: str, env: Mapping[str, str]) -> tuple[str, Mapping[str, str]]:
    """The name and the environment with which we find what a process in ``cwd`` would find."""
    if cwd is None:
        return name, env
    if os.path.dirname(name):
        return os.path.join(cwd, name.removeprefix("./")), env
    if sys.platform == "win32":
        return name, env
    entries = env.get("PATH", os.defpath).split(":")
    return name, {"PATH": ":".join(os.path.join(cwd, entry) for entry in entries)}


def _with_hint(error: CannotStart, existing: str, rule: str) -> CannotStart:
    reason = f"{error}; {existing.replace('/./', '/')!r} does exist, but {rule}"
    return CannotStart(error.obstacle, reason, error.errno, error.path)
