"""Checks a stage's working directory before the spawn.

A spawn fails with the same errno whether the directory or the program is missing, so without this
check the error message would blame the program.
"""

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
    """Raise ``CannotStart``, with the reason, unless a child could start in this directory."""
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
    reason = f"the working directory {cwd!r} {problem}{advice}"
    raise CannotStart(SpawnFailure.OTHER, reason, code, cwd)


def why_unreachable(path: str) -> int:
    """Return the errno that explains why ``stat`` has just failed for this path."""
    try:
        os.stat(path)
    except OSError as error:
        # An OSError with no errno was raised by a signal handler, and not by the system.
        if error.errno is None:
            raise
        return error.errno
    return errno.ENOENT  # The path has been created since the first try.


def tilde_advice(*paths: str) -> str:
    """Return a hint to append to a "not found" message, if a path seems to need ``~`` expanded.

    The paths may have been made absolute by now, so we look for ``~`` in every component.
    """
    if any(part.startswith("~") for path in paths for part in path.split(os.sep)):
        return "; ~ is not expanded, so use os.path.expanduser"
    return ""
