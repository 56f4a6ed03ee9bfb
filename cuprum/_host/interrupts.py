"""Keeps an exception from a signal handler from being taken for an error of ours.

A handler can raise anything at any point of the main thread, and ``TimeoutError``, its usual
choice, is an ``OSError``. So code on the caller's side never swallows an exception without asking
here, and avoids the functions of ``os.path`` that would swallow it.
"""

import os
from contextlib import suppress
from itertools import pairwise
from types import TracebackType


def is_interruption(error: BaseException) -> bool:
    """Whether it is a cancellation or an exit, or was raised by a signal handler.

    A handler is known by its second argument, which is the frame that it interrupted.
    """
    if not isinstance(error, Exception):
        return True
    frames, traceback = [], error.__traceback__
    while traceback is not None:
        frames.append(traceback.tb_frame)
        traceback = traceback.tb_next
    return any(
        argument is caller
        for caller, called in pairwise(frames)
        for value in called.f_locals.values()
        for argument in (value if type(value) is tuple else [value])
    )


class ignoring(suppress):
    """``contextlib.suppress`` for the caller's side: it lets interruptions through."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is None or is_interruption(error):
            return False
        return super().__exit__(kind, error, traceback)


def status_of(path: str, *, follow_links: bool = True) -> os.stat_result | None:
    """None if it does not exist, or cannot be reached."""
    with ignoring(OSError):
        return os.stat(path, follow_symlinks=follow_links)
    return None


def mode_of(path: str, *, follow_links: bool = True) -> int:
    """For the tests of the ``stat`` module, all of which are false for a missing file."""
    status = status_of(path, follow_links=follow_links)
    return 0 if status is None else status.st_mode


def place_of(path: str) -> tuple[object, str]:
    """Equal for two paths to one directory entry, but not for two links to one file."""
    directory, name = os.path.split(os.path.normcase(path))
    status = status_of(directory)
    return directory if status is None else (status.st_dev, status.st_ino), name
