"""The errors. Each is also the standard error that an existing ``except`` clause expects."""

import subprocess
from typing import TYPE_CHECKING, Any, Literal

from cuprum._results.result import Result

if TYPE_CHECKING:
    from cuprum._batch import Batch


class CuprumError(Exception):
    """The base of all our errors. They pickle, and ``result`` is the run's where there is one."""

    result: Result | None = None

    def __init__(self, message: str, **attributes: object) -> None:
        self.args = (message,)
        for name, value in attributes.items():
            setattr(self, name, value)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        slots = ("errno", "strerror", "filename") if isinstance(self, OSError) else ()
        return (
            type(self),
            self.args,
            {**vars(self), **{name: getattr(self, name) for name in slots}},
        )


class CommandFailed(CuprumError, subprocess.CalledProcessError):
    """A stage ended with a code outside its ``ok_codes``.

    It has ``cmd``, ``returncode``, ``stdout`` and ``stderr``, the last two as text.
    """

    result: Result


class TimeoutExpired(CuprumError, subprocess.TimeoutExpired, TimeoutError):
    """A limit fired.

    ``clock`` says which (``"timeout"``, ``"idle"`` or ``"budget"``), and ``timeout`` its length in
    seconds. ``stdout`` and ``stderr`` hold the partial output, as text.
    """

    result: Result
    timeout: float
    clock: Literal["timeout", "idle", "budget"]
    if TYPE_CHECKING:
        output: Any
        stderr: Any

        @property
        def stdout(self) -> str: ...  # type: ignore[override]


class OutputLimitExceeded(CuprumError):
    """A stream or a line passed ``max_output``, or a reader began after output was dropped."""


class SpawnError(CuprumError, OSError):
    """A stage could not be started."""

    result: Result


class ProgramNotFound(SpawnError, FileNotFoundError):
    """The program does not exist, or its ``#!`` interpreter does not."""


class ProgramNotExecutable(SpawnError, PermissionError):
    """The program exists and cannot be run."""


class ProgramNotAllowed(SpawnError):
    """The program is not in the ``allow`` list of an enclosing :func:`scope`."""


class BatchFailed(CuprumError):
    """A batch was not ``ok``. ``batch`` is whole, and ``result`` is its first failure, if any."""

    batch: "Batch"


class Desynchronized(CuprumError):
    """An earlier request was not answered, so the next reply might be its and not yours."""


# Users catch these by their bases, so they need no public names.


class PathNotFound(SpawnError, FileNotFoundError):
    pass


class PathNotPermitted(SpawnError, PermissionError):
    pass


class WaitTimedOut(CuprumError, TimeoutError):
    pass


class InputClosed(CuprumError, BrokenPipeError):
    pass


# Tracebacks and pickles should name the public home.
for _public in (
    CuprumError,
    CommandFailed,
    TimeoutExpired,
    OutputLimitExceeded,
    SpawnError,
    ProgramNotFound,
    ProgramNotExecutable,
    ProgramNotAllowed,
    BatchFailed,
    Desynchronized,
):
    _public.__module__ = "cuprum"
