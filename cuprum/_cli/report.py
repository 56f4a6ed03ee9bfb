"""Writes the ``--report`` file.

Where we can, we write a temporary file and rename it, so that a reader sees the whole report or
none. A FIFO, a device, or a file in a directory that we cannot write to is written in place.
"""

import json
import os
import stat

from cuprum._command.arguments import absolute
from cuprum._engine.files import RunFile
from cuprum._engine.plan import FilePlan
from cuprum._host.files import mode_of
from cuprum._results.result import Result


def check_writable(path: str) -> None:
    """Raise now if the report could not be written, rather than after the program has run."""
    if _can_be_replaced(path):
        _replace(path, None)
    elif not stat.S_ISFIFO(mode_of(path)):
        # A FIFO is not tried, because its reader would take our close for the end of the report.
        open(path, "ab").close()


def write_report(path: str, result: Result, code: int) -> None:
    data = f"{json.dumps(result.to_dict() | {'exit_code': code}, indent=2)}\n".encode()
    if _can_be_replaced(path):
        _replace(path, data)
    else:
        with open(path, "ab" if _is_a_stream(path) else "wb") as file:
            file.write(data)


def _is_a_stream(path: str) -> bool:
    """Whether the path names an open descriptor.

    That may lead to a regular file which also holds the program's output, so we must only append.
    """
    return path.startswith(("/dev/std", "/dev/fd/", "/proc/"))


def _can_be_replaced(path: str) -> bool:
    """Whether we may rename a new file to the path, which is so if nothing is there yet.

    An existing file has to be a regular one, in a directory that we can write to.
    """
    mode, directory = mode_of(path), os.path.dirname(os.path.realpath(path))
    return not mode or (
        stat.S_ISREG(mode) and not _is_a_stream(path) and os.access(directory, os.W_OK)
    )


def _replace(path: str, data: bytes | None) -> None:
    """Replace the file atomically. If ``data`` is None, only try to create the temporary file."""
    file = RunFile(FilePlan("report", absolute(path), atomic=True))
    try:
        file.open()
        if data is not None:
            with open(file.fileno(), "wb", closefd=False) as buffered:
                buffered.write(data)
            file.commit()
    finally:
        file.close()
