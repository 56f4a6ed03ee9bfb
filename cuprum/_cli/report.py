"""Writes the ``--report`` file.

Where we can, we write a temporary file and rename it, so that a reader sees the whole report or
none. A FIFO, a device, or a file in a directory that we cannot write to is written in place.
"""

import json
import os
import stat
from contextlib import closing

from cuprum._command.arguments import absolute
from cuprum._engine.files import RunFile
from cuprum._engine.plan import FilePlan
from cuprum._host.files import mode_of
from cuprum._results.errors import CuprumError

_STREAMS = ("/dev/std", "/dev/fd/", "/proc/")
"""The paths that name an open descriptor. That may lead to a regular file which also holds the
program's output, so we must only append."""


def write(path: str, report: dict[str, object] | None) -> None:
    """Write the report. With None, only raise now if it could not be written after the run."""
    data = None if report is None else f"{json.dumps(report, indent=2)}\n".encode()
    try:
        if _can_be_replaced(path):
            with closing(RunFile(FilePlan("report", absolute(path), atomic=True))) as temporary:
                temporary.open()
                if data is not None:
                    with open(temporary.fileno(), "wb", closefd=False) as file:
                        file.write(data)
                    temporary.commit()
        # A FIFO is not tried, because its reader would take our close for the end of the report.
        elif data or not stat.S_ISFIFO(mode_of(path)):
            with open(path, "wb" if data and not path.startswith(_STREAMS) else "ab") as file:
                file.write(data or b"")
    except OSError as error:
        raise CuprumError(f"cannot write the report {path!r}: {error.strerror}") from None


def _can_be_replaced(path: str) -> bool:
    """Whether we may rename a new file to the path, which is so if nothing is there yet.

    An existing file has to be a regular one, in a directory that we can write to.
    """
    mode, directory = mode_of(path), os.path.dirname(os.path.realpath(path))
    is_a_file = stat.S_ISREG(mode) and not path.startswith(_STREAMS)
    return not mode or (is_a_file and os.access(directory, os.W_OK))
