"""The exception classes. ``failures.py`` builds most of the exceptions that a run raises.

Where the standard library has an error for the same thing, our class inherits from that too, so
that an existing ``except`` clause still catches it.
"""

import subprocess
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from cuprum._results.result import Batch, Result, partial_text


class CuprumError(Exception):
    """The base class of all cuprum's errors. Every one of them can be pickled.

    ``result`` is the :class:`Result` of the run that the error is about, or None if there is none.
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
    """A stage ended with an exit code that is not among its ``ok_codes``.

    The error has the attributes ``cmd``, ``returncode``, ``stdout`` and ``stderr``. The last two
    are text.
    """

    result: Result
    if not TYPE_CHECKING:
        output, stderr = _output("stdout"), _output("stderr")


class TimeoutExpired(CuprumError, subprocess.TimeoutExpired, TimeoutError):
    """The run ran out of time.

    ``clock`` says which time limit ran out: ``"timeout"``, ``"idle"`` or ``"budget"``. ``timeout``
    is the length of that limit in seconds. ``stdout`` and ``stderr`` have the output so far, as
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
    """A stream or a line was longer than ``max_output``, or you asked for output that cuprum had
    already dropped."""

    offset: int | None = None
    """If :meth:`DurableRun.read` raised this error, the offset of the next byte that was kept."""


class LimitExceeded(CuprumError):
    """The run's processes went over one of its :class:`Limits`, and were killed.

    ``limit`` says which one: ``"memory"``, ``"cpu_time"`` or ``"processes"``. ``used`` is how much
    they had used, in bytes, seconds or processes.
    """

    result: Result
    limit: Literal["memory", "cpu_time", "processes"]
    used: float


class SpawnError(CuprumError, OSError):
    """A stage could not be started."""

    result: Result


class ProgramNotFound(SpawnError, FileNotFoundError):
    """The program does not exist, or the interpreter in its ``#!`` line does not."""


class ProgramNotExecutable(SpawnError, PermissionError):
    """The program exists, but cannot be run."""


class ProgramNotAllowed(SpawnError):
    """The program is not in the ``allow`` list of an enclosing :func:`scope`."""


class ConnectionFailed(CuprumError):
    """The client of a :class:`Via`, such as ``ssh``, failed or ended without reporting the remote
    program's exit code.

    The remote program may or may not have done its work. This error is raised even with
    ``check=False``.
    """

    result: Result


class BatchFailed(CuprumError):
    """Not every run of a batch succeeded.

    ``batch`` is the :class:`Batch`, with the results of all the runs. ``result`` is the result of
    the first failure, if there was one.
    """

    batch: Batch


class Interrupted(CuprumError):
    """Your program got a signal under :func:`handle_signals`, so the run was stopped or never
    started.

    ``signal`` is the number of that signal.
    """

    result: Result
    signal: int


class RunLost(CuprumError):
    """A :class:`DurableRun` is over, but its result is not available.

    Its logs are still in ``directory``.
    """

    directory: str


class RunExists(CuprumError, FileExistsError):
    """The directory given to :func:`submit` already holds a run."""


class RunNotFound(CuprumError, FileNotFoundError):
    """The directory holds no :class:`DurableRun`, or no longer holds the one that you attached
    to."""


class Desynchronized(CuprumError):
    """An earlier :meth:`Process.request` got no reply, so the next reply might belong to that
    request."""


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
