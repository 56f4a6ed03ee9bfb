"""Checks a working directory, whose absence the system would blame on the program."""

import errno
import os
import stat

from cuprum._engine.system import CannotStart, Obstacle
from cuprum._host.interrupts import mode_of


def check_cwd(cwd: str | None) -> None:
    if cwd is None:
        return
    if not (mode := mode_of(cwd)):
        problem, code = "does not exist", errno.ENOENT
    elif not stat.S_ISDIR(mode):
        problem, code = "is not a directory", errno.ENOTDIR
    elif not os.access(cwd, os.X_OK):
        problem, code = "may not be entered", errno.EACCES
    else:
        return
    raise CannotStart(Obstacle.OTHER, f"the working directory {cwd!r} {problem}", code, cwd)
