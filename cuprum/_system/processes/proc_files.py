"""Reads the files of /proc, whose processes may go at any moment."""

import os

from cuprum._host import native
from cuprum._host.interrupts import ignoring

TICKS = os.sysconf("SC_CLK_TCK")
OUT_OF_REACH = (FileNotFoundError, ProcessLookupError, PermissionError)


def status(directory: str) -> tuple[str, list[bytes]]:
    """The name in the ``stat`` of a process or a thread, which may hold anything, and the rest."""
    start, _, rest = (read(f"{directory}/stat") or b"").rpartition(b")")
    return os.fsdecode(start.partition(b"(")[2]), rest.split()


def read(path: str) -> bytes | None:
    """None if the process is gone or hidden. Any other error means that we could not look."""
    with ignoring(*OUT_OF_REACH):
        return open_file(path).readall()
    return None


def open_file(path: str) -> native.OwnedFile:
    return next(map(native.OwnedFile, native.opened(native.os.open, path, os.O_RDONLY)))
