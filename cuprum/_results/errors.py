"""The exception classes. ``failures.py`` builds most of the exceptions that a run raises.

Where the standard library has an error for the same thing, our class inherits from that too, so
that an existing ``except`` clause still catches it.
"""

import subprocess
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from cuprum._results.result import Batch, Result, partial_text


class CuprumError(Exception):
    """The base of all our errors, which can all be pickled.

    ``result`` is the result of the run that the error is about, or None if there is none.
    """

    result: Result | None = None

    def __init__(self, message: str, **attributes: object) -> None:
        self.args = (message,)
        for name, value in attributes.items():
            setattr(self, name, value)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        # An OSError keeps these attributes outside ``__dict__``, where pickle would miss them.
        slots = ("errno", "strerror", "filename") if isinstance(self, OSError) else ()
        state = vars(self) | {name: getattr(self, name) for name in slots}
        return type(self), self.args, state


def _output(stream: str) -> Any:
    """Make the property that gives an error's stdout or stderr as text.

    The output may be huge, so it is decoded only on first use.
    """

    return cached_property(lambda error: partial_text(error.result, stream))


class CommandFailed(CuprumError, subprocess.CalledProcessError):
    """A stage ended with a code outside its ``ok_codes``.

    It has ``cmd``, ``returncode``, ``stdout`` and ``stderr``, the last two as text.
    """

    result: Result
    if not TYPE_CHECKING:
        output, stderr = _output("stdout"), _output("stderr")


class TimeoutExpired(CuprumError, subprocess.TimeoutExpired, TimeoutError):
    """The run ran out of time.

    ``clock`` says which limit it reached (``"timeout"``, ``"idle"`` or ``"budget"``), and
    ``timeout`` is that limit in seconds. ``stdout`` and ``stderr`` hold the partial output, as
    text.
    """

    result: Result
    timeout: float
    clock: Literal["timeout", "idle", "budget"]
    if TYPE_CHECKING:
        output: Any
        stderr: Any

        @property
        def stdout(self) -> str: ...  # type: ignore[override]
    else:
        output, stderr = _output("stdout"), _output("stderr")


class OutputLimitExceeded(CuprumError):
    """A stream or a line passed ``max_output``, or a reader began after output was dropped."""

    offset: int | None = None
    """If :meth:`DurableRun.read` raised this error, the offset of the next byte that was kept."""


class LimitExceeded(CuprumError):
    """The run's tree passed one of its :class:`Limits`, and was killed.

    ``limit`` is the name of that field, and ``used`` is in its unit: bytes, seconds or processes.
    """

    result: Result
    limit: Literal["memory", "cpu_time", "processes"]
    used: float


class SpawnError(CuprumError, OSError):
    """A stage could not be started."""

    result: Result


class ProgramNotFound(SpawnError, FileNotFoundError):
    """The program does not exist, or its ``#!`` interpreter does not."""


class ProgramNotExecutable(SpawnError, PermissionError):
    """The program exists and cannot be run."""


class ProgramNotAllowed(SpawnError):
    """The program is not in the ``allow`` list of an enclosing :func:`scope`."""


class ConnectionFailed(CuprumError):
    """The client of a :class:`Via` failed, or ended without the remote program's status.

    The program may or may not have done its work. ``check=False`` does not excuse this.
    """

    result: Result


class BatchFailed(CuprumError):
    """A batch was not ``ok``.

    ``batch`` has the results of all its runs, and ``result`` is its first failure, if any.
    """

    batch: Batch


class Interrupted(CuprumError):
    """This program got ``signal`` under :func:`handle_signals`, so the run was ended or refused."""

    result: Result
    signal: int


class RunLost(CuprumError):
    """The durable run in ``directory`` is over, and its result cannot be had. Its logs remain."""

    directory: str


class RunExists(CuprumError, FileExistsError):
    """The directory given to :func:`submit` already holds a run."""


class RunNotFound(CuprumError, FileNotFoundError):
    """A directory holds no durable run, or no longer holds the one that was attached to."""


class Desynchronized(CuprumError):
    """An earlier request was not answered, so the next reply might belong to that request."""


# Users catch the errors below by their base classes, so these need no public names.


class PathNotFound(SpawnError, FileNotFoundError):
    """A working directory or a file of the run does not exist."""


class PathNotPermitted(SpawnError, PermissionError):
    """A working directory or a file of the run may not be used."""


class PathNotADirectory(SpawnError, NotADirectoryError):
    """A working directory, or a directory on the way to a file of the run, is a file."""


class PathIsADirectory(SpawnError, IsADirectoryError):
    """A file of the run is a directory."""


class WriteFailed(CuprumError, OSError):
    """A run's output could not be written to the file in ``filename``, as on a full disk."""


class WriteNotPermitted(WriteFailed, PermissionError):
    """An atomic file may not be put in place."""


class WriteToDirectory(WriteFailed, IsADirectoryError):
    """A directory has taken the place of an atomic file."""


class WritePathGone(WriteFailed, FileNotFoundError):
    """The directory of an atomic file, or its temporary file, was removed during the run."""


class ReaderLeft(WriteFailed, BrokenPipeError):
    """A run's output goes to a pipe that has no reader any more."""


_PATH_ERRORS = PathNotFound, PathNotPermitted, PathNotADirectory, PathIsADirectory
_WRITE_ERRORS = WriteNotPermitted, WriteToDirectory, WritePathGone, ReaderLeft


def for_errno(base: type[CuprumError], number: int | None) -> type[CuprumError]:
    """Our subclass of ``base`` that is also the standard error for an errno, or else ``base``."""
    # The constructor of OSError picks the standard subclass, such as FileNotFoundError.
    bases = base, type(OSError(number, ""))
    return next((each for each in _PATH_ERRORS + _WRITE_ERRORS if each.__bases__ == bases), base)


class OutOfMemory(OutputLimitExceeded, MemoryError):
    """Output could not be captured for want of memory."""


class WaitTimedOut(CuprumError, TimeoutError):
    """A wait on a live process gave up. The run goes on."""


class InputClosed(CuprumError, BrokenPipeError):
    """A live process takes no more input."""


class OutputEnded(CuprumError, EOFError):
    """A stream of a live process ended before a read had what it wanted."""


class AlreadyReading(CuprumError, RuntimeError):
    """A stream of a live process has one read position, so it takes one read at a time."""
