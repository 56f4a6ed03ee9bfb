"""Starts one process through ``Popen``, on the caller's thread."""

import errno
import os
import subprocess
from typing import Any

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import StagePlan
from cuprum._engine.system import Descriptors
from cuprum._host.c_environment import inherited_with
from cuprum._system.windows import kernel
from cuprum._system.windows.programs import command_line

_SUSPENDED = 0x4
_NOT_EXECUTABLE = (5, 193, 216)
"""ERROR_ACCESS_DENIED, ERROR_BAD_EXE_FORMAT and ERROR_EXE_MACHINE_TYPE_MISMATCH."""


def start_suspended(
    process: Any, stage: StagePlan, program: str, descriptors: Descriptors, own_group: bool
) -> None:
    """Spawn a stage by calling the constructor of ``process``, a ``Popen`` not yet initialised.

    The child starts suspended, so that it can start nothing before it has been put in its job.
    """
    ends = (subprocess.DEVNULL if end is None else end for end in descriptors.values())
    ours = dict(zip(("stdin", "stdout", "stderr"), ends, strict=True), cwd=stage.cwd)
    if stage.is_subprocess_call:
        flags = _SUSPENDED | stage.popen["creationflags"]
        env = inherited_with(stage.env.changes) if stage.env.inherits else stage.env.as_dict()
        process.__init__(**{**ours, **stage.popen, "env": env, "creationflags": flags})
        return
    executable, line = command_line(stage, program)
    flags = _SUSPENDED | (subprocess.CREATE_NEW_PROCESS_GROUP if own_group else 0)
    # If we have no console, Windows would open a window for a child that is a console program.
    if not kernel.attached():
        flags |= subprocess.CREATE_NO_WINDOW
    # Few programs can start without SYSTEMROOT.
    env = {"SYSTEMROOT": os.environ.get("SYSTEMROOT", ""), **stage.env.as_dict()}
    try:
        process.__init__(line, executable=executable, env=env, creationflags=flags, **ours)
    except OSError as error:
        if error.winerror not in _NOT_EXECUTABLE:
            raise
        reason = f"{program!r} cannot be executed: {error.strerror}"
        raise CannotStart(SpawnFailure.NOT_EXECUTABLE, reason, errno.EACCES, program) from None
