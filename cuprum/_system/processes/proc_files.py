"""Reads the files of /proc, whose processes may go at any moment."""

import os
from contextlib import suppress

from cuprum._host import native

TICKS = os.sysconf("SC_CLK_TCK")
OUT_OF_REACH = (FileNotFoundError, ProcessLookupError, PermissionError)


def status(directory: str) -> tuple[str, list[bytes]]:
    """The name in the ``stat`` of a process or a thread, which may hold anything, and the rest."""
    start, _, rest = (read(f"{directory}/stat") or b"").rpartition(b")")
    return os.fsdecode(start.partition(b"(")[2]), rest.split()


def live_directory(pid: int) -> str:
    """Where to read a process's memory, environment and descriptors.

    Its own directory shows them as its first thread has them, and a thread that has called
    ``pthread_exit`` has none. Every other thread has a directory just like it, which is not listed.
    """
    directory = f"/proc/{pid}"
    if status(directory)[1][:1] == [b"Z"]:
        with suppress(*OUT_OF_REACH):
            others = (each for each in os.listdir(f"{directory}/task") if each != str(pid))
            return f"/proc/{next(others, pid)}"
    return directory


def read(path: str) -> bytes | None:
    """None if the process is gone or hidden. Any other error means that we could not look."""
    with suppress(*OUT_OF_REACH):
        return open_file(path).readall()
    return None


def open_file(path: str) -> native.OwnedFile:
    return native.OwnedFile(path)
