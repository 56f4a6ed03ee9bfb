"""Ends the child of ``cuprum.subprocess.Popen`` together with all its descendants.

No run supervises such a child. This is the Windows counterpart of ``posix/descendants.py``.
"""

from collections.abc import Callable
from typing import IO, Any

from cuprum._system.windows.jobs import JobObject

_SUSPENDED = 0x4
_AFTER_STARTUPINFO = 7
"""Among the arguments of ``Popen._execute_child`` after ``args``, ``creationflags`` is the first
number from this position on. gevent's method has one more argument before it than the standard."""
_TERMINATED = 1  # The code that the standard ``terminate`` gives.


class Descendants:
    """The tree of one ``Popen``. Call ``prepare`` before the spawn, and ``follow`` after it.

    Its job does not kill on closing, since a standard ``Popen``'s child outlives the object.
    """

    is_inherited = False

    def __init__(self) -> None:
        self._job = JobObject(binding=False)

    def __del__(self) -> None:
        if hasattr(self, "_job"):
            self._job.close()

    def prepare(self, *arguments: Any) -> list[Any]:
        """Have the child start suspended, so that it can start nothing before it is in the job."""
        changed = list(arguments)
        flags = _AFTER_STARTUPINFO + (not isinstance(changed[_AFTER_STARTUPINFO], int))
        self._stays_suspended = bool(changed[flags] & _SUSPENDED)
        changed[flags] |= _SUSPENDED
        return changed

    def follow(self, pid: int) -> None:
        """Put the child in the job, and resume it unless the user asked for it to start
        suspended."""
        self._job.adopt(pid, resume=not self._stays_suspended)

    @staticmethod
    def may_hold(pipe: IO[Any]) -> bool:
        """True if a descendant may be using the pipe, which we assume unless our end is closed.

        To peek at the pipe would block while a thread of ``communicate`` is reading it.
        """
        return not pipe.closed

    def signal(self, number: int, signal_child: Callable[[], None], is_reaped: bool) -> None:
        try:
            signal_child()
        finally:
            self._job.end(_TERMINATED)
