"""Reads the files of /proc, whose processes may go at any moment."""

import os
from contextlib import suppress

from cuprum._host import native

TICKS = os.sysconf("SC_CLK_TCK")
GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def status(directory: str) -> tuple[str, list[bytes]]:
    """The name in the ``stat`` file of a process or a thread, and the fields that follow it.

    Index 0 of those is field 3 in proc(5), the state. The name may hold spaces and brackets.
    """
    start, _, fields = (read(f"{directory}/stat") or b"").rpartition(b")")
    return os.fsdecode(start.partition(b"(")[2]), fields.split()


def live_directory(pid: int) -> str:
    """Where to read a process's memory, environment and descriptors.

    Its own directory shows them as its first thread has them, and a thread that has called
    ``pthread_exit`` has none. Every other thread has a directory just like it, which is not listed.
    """
    directory = f"/proc/{pid}"
    if status(directory)[1][:1] == [b"Z"]:
        with suppress(*GONE_OR_HIDDEN):
            others = (each for each in os.listdir(f"{directory}/task") if each != str(pid))
            return f"/proc/{next(others, pid)}"
    return directory


def read(path: str) -> bytes | None:
    """None if the process is gone or hidden. Any other error means that we could not look."""
    with suppress(*GONE_OR_HIDDEN):
        return open_file(path).readall()
    return None


def open_file(path: str) -> native.OwnedFile:
    return native.OwnedFile(path)
