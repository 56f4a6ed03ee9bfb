"""Checks a working directory, whose absence the system would blame on the program."""

import errno
import os
import stat

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._host.files import mode_of

_PROBLEMS = {
    errno.ENOENT: "does not exist",
    errno.ENOTDIR: "is not a directory",
    errno.EACCES: "may not be entered",
}


def check_cwd(cwd: str) -> None:
    if not (mode := mode_of(cwd)):
        code = why_unreachable(cwd)
    elif not stat.S_ISDIR(mode):
        code = errno.ENOTDIR
    elif not os.access(cwd, os.X_OK):
        code = errno.EACCES
    else:
        return
    problem = _PROBLEMS.get(code, f"cannot be used: {os.strerror(code)}")
    advice = tilde_advice(cwd) if code == errno.ENOENT else ""
    raise CannotStart(
        SpawnFailure.OTHER, f"the working directory {cwd!r} {problem}{advice}", code, cwd
    )


def why_unreachable(path: str) -> int:
    """The errno for a path that could not be looked at."""
    try:
        os.stat(path)
    except OSError as error:
        if error.errno is None:  # It comes from a signal handler.
            raise
        return error.errno
    return errno.ENOENT  # It has appeared since.


def tilde_advice(*paths: str) -> str:
    """For paths that were not found. They may have been made absolute, so any part counts."""
    if any(part.startswith("~") for path in paths for part in path.split(os.sep)):
        return "; ~ is not expanded, so use os.path.expanduser"
    return ""
