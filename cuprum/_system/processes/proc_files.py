"""Reads the files of ``/proc``, and makes sense of those about a process's memory."""

import os
import re
from contextlib import suppress

from cuprum._host import native
from cuprum._system.processes.table import Share

# Reads the files of /proc, whose processes may go at any moment.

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


# How much memory a Linux process holds, and of which kinds.

_MAPPING = re.compile(rb"^[0-9a-f]+-[0-9a-f]+ (....) ", re.MULTILINE)
_FEW_DIRTY_BYTES = 1 << 20


def peak(pid: int) -> int:
    return _size(read(f"{live_directory(pid)}/status") or b"", b"VmHWM")


def unbacked(pid: int) -> int | None:
    text = read(f"{live_directory(pid)}/status") or b""
    if b"\nVmRSS:" in text and b"\nRssAnon:" not in text:
        return None  # A system that only imitates Linux may give the total alone.
    return _size(text, b"RssAnon", b"RssShmem")


def share(pid: int) -> Share | None:
    directory = live_directory(pid)
    if not (totals := read(f"{directory}/smaps_rollup")):
        return None
    charged = _size(totals, b"Pss_Anon", b"Pss_Shmem")
    dirty_files = _dirty(totals) - _size(totals, b"Anonymous", b"Pss_Shmem")
    # Before Linux 5.3, the totals do not tell the kinds of page apart.
    if dirty_files > _FEW_DIRTY_BYTES or b"\nPss_Anon:" not in totals:
        charged = max(charged, _written_share(read(f"{directory}/smaps") or b""))
    return Share(_size(totals, b"Pss"), charged)


def _written_share(mappings: bytes) -> int:
    """The share of those pages that the process can have written to itself.

    Linux calls a page dirty whoever wrote it, so a file that was made a moment ago is dirty for all
    who read it. Only through a writable, shared mapping can a process have dirtied a file.
    """
    parts, total = _MAPPING.split(mappings), 0
    for permissions, text in zip(parts[1::2], parts[2::2], strict=True):
        writes_through = b"w" in permissions and b"s" in permissions
        written = _dirty(text) if writes_through else _size(text, b"Anonymous")
        total += min(written, _size(text, b"Pss"))
    return total


def _dirty(text: bytes) -> int:
    return _size(text, b"Private_Dirty", b"Shared_Dirty")


def _size(text: bytes, *labels: bytes) -> int:
    """The bytes in lines such as ``Pss:  12 kB``, added up. A missing line counts as none."""
    values = [text.partition(b"\n%s:" % label)[2].split(None, 1) for label in labels]
    return sum(int(words[0]) * 1024 for words in values if words)
