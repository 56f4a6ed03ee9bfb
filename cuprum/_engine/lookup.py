"""Finds a stage's program, for a launch. A relative path goes as it would after ``cd``."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import Allowed, Environment, StagePlan
from cuprum._engine.system import System
from cuprum._host.files import mode_of, place_of


def find_program(
    system: System, stage: StagePlan, allowed: Sequence[Allowed], thoroughly: bool
) -> str:
    """The path to run. If the stage cannot start, this raises why, as far as that can be told."""
    if stage.standard:
        return _standard_program(system, stage, allowed)
    if stage.via is not None:
        return _remote_client(system, stage, allowed)
    try:
        if stage.cwd is not None:
            system.check_directory(stage.cwd)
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
    for each in allowed:
        _check_allowed(system, program, each)
    system.check_spawnable(stage, program, thoroughly)
    return program


def seen_from(cwd: str | None, name: str, env: Environment) -> tuple[str, Environment]:
    """The name and the environment with which we find what a process in ``cwd`` would find."""
    if cwd is None:
        return name, env
    if os.path.dirname(name):
        return os.path.join(cwd, name.removeprefix("./")), env
    if sys.platform == "win32":
        return name, env
    entries = env.get("PATH", os.defpath).split(":")
    return name, Environment(False, {"PATH": ":".join(os.path.join(cwd, e) for e in entries)})


def _standard_program(system: System, stage: StagePlan, allowed: Sequence[Allowed]) -> str:
    """``Popen`` looks it up by itself, so we do only if a scope limits what may run.

    On POSIX it looks after the change of directory, and on Windows before, in our own ``PATH``.
    """
    name = os.fsdecode(stage.popen.get("executable") or stage.argv[0])
    for each in allowed:
        seen = (
            (name, Environment(True, {}))
            if os.name == "nt"
            else seen_from(stage.cwd, name, stage.env)
        )
        _check_allowed(system, system.locate(*seen), each)
    return name


def _remote_client(system: System, stage: StagePlan, allowed: Sequence[Allowed]) -> str:
    """A remote program cannot be looked up from here, so a scope has to allow its very name."""
    program = stage.argv[0]
    for each in allowed:
        if program not in each.programs:
            reason = f"{program!r} is not among the allowed programs {list(each.programs)}"
            raise CannotStart(SpawnFailure.NOT_ALLOWED, reason, None, program)
    if stage.remote is None:
        system.check_spawnable(stage, program, False)
        return program
    try:
        return system.locate(stage.remote.prefix[0], Environment(True, {}))
    except CannotStart as error:
        reason = f"its client {error} on this machine"
        raise CannotStart(error.failure, reason, error.errno, error.path) from None


def _check_allowed(system: System, program: str, allowed: Allowed) -> None:
    """``/bin/sh`` is ``/usr/bin/sh`` where ``/bin`` is a link, but two links to one binary
    (busybox) are two programs."""
    for name in allowed.programs:
        with suppress(CannotStart):
            if place_of(system.locate(name, allowed.env)) == place_of(program):
                return
    reason = f"{program!r} is not among the allowed programs {list(allowed.programs)}"
    raise CannotStart(SpawnFailure.NOT_ALLOWED, reason, None, program)


def _with_hint(error: CannotStart, existing: str, rule: str) -> CannotStart:
    reason = f"{error}; {existing.replace('/./', '/')!r} does exist, but {rule}"
    return CannotStart(error.failure, reason, error.errno, error.path)
