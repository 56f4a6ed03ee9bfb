"""Internal errors for a run that could not start, or could not write its output.

Users never see these. ``_results`` turns them into the public errors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto


class SpawnFailure(Enum):
    """The kinds of reason why a stage cannot be spawned."""

    NOT_FOUND = auto()
    NOT_EXECUTABLE = auto()
    NOT_ALLOWED = auto()
    OTHER = auto()


class CannotStart(Exception):
    """Why a stage cannot be spawned, in words for the user."""

    def __init__(self, failure: SpawnFailure, reason: str, errno: int | None, path: str | None):
        super().__init__(reason)
        self.failure = failure
        self.errno = errno
        self.path = path


class CannotWrite(Exception):
    """We could not write a run's output. ``name`` is the file's path, or the stream's name."""

    def __init__(self, name: str, errno: int) -> None:
        super().__init__(name, errno)
        self.name = name
        self.errno = errno


@contextmanager
def naming_failed_writes(name: str) -> Iterator[None]:
    """Turn a failed write in the block into a ``CannotWrite`` that names the file.

    The system's own error for a write does not say which file it was about.
    """
    try:
        yield
    except OSError as error:
        # With no errno it is a signal handler's exception, which the user has to get unchanged.
        if error.errno is None:
            raise
        raise CannotWrite(name, error.errno) from None
