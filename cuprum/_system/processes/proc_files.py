"""Reads the files of ``/proc``, and makes sense of those about a process's memory.

A process may end at any moment, or be hidden from us. That is no error here: its files just read as
missing.
"""

import os
import re
from contextlib import suppress

from cuprum._host import native
from cuprum._system.processes.table import Share

TICKS = os.sysconf("SC_CLK_TCK")
GONE_OR_HIDDEN = (FileNotFoundError, ProcessLookupError, PermissionError)
IS_REAL_LINUX = all(
    os.access(f"/proc/self/{name}", os.F_OK) for name in ("smaps_rollup", "timerslack_ns")
)
"""A system that only imitates Linux, such as gVisor, lacks these files. We then take none of the
shortcuts that rest on what Linux does without promising it."""


def read_stat(directory: str) -> tuple[str, list[bytes]]:
    """The name in the ``stat`` file of a process or a thread, and the fields that follow it.

    Index 0 of those is field 3 in proc(5), the state. The name may hold spaces and brackets.
    """
    start, _, fields = (read(f"{directory}/stat") or b"").rpartition(b")")
    return os.fsdecode(start.partition(b"(")[2]), fields.split()


def live_directory(pid: int) -> str:
    """Return the directory in which to read a process's memory, environment and descriptors.

    /proc/PID shows them as the first thread has them, and a thread that has called ``pthread_exit``
    has none. In that case we use another thread's directory, /proc/TID, which exists though a
    listing of /proc does not show it.
    """
    directory = f"/proc/{pid}"
    if read_stat(directory)[1][:1] == [b"Z"]:
        with suppress(*GONE_OR_HIDDEN):
            others = (each for each in os.listdir(f"{directory}/task") if each != str(pid))
            return f"/proc/{next(others, pid)}"
    return directory


def read(path: str) -> bytes | None:
    """Return a file's contents, or None if the process is gone or hidden.

    Any other error, such as a lack of descriptors, is raised. It says nothing about the process.
    """
    with suppress(*GONE_OR_HIDDEN):
        return open_file(path).readall()
    return None


def open_file(path: str) -> native.OwnedFile:
    return native.OwnedFile(path)


_MAPPING = re.compile(rb"^[0-9a-f]+-[0-9a-f]+ (....) ", re.MULTILINE)
"""Matches the first line of a mapping in ``smaps``, and captures its permissions."""
_FEW_DIRTY_BYTES = 1 << 20
"""Dirty file pages up to this size are not worth reading ``smaps``, which lists every mapping."""


def peak(pid: int) -> int:
    """See ``ProcessTable.peak``."""
    return _size(read(f"{live_directory(pid)}/status") or b"", b"VmHWM")


def unbacked(pid: int) -> int | None:
    """See ``ProcessTable.unbacked``."""
    text = read(f"{live_directory(pid)}/status") or b""
    if b"\nVmRSS:" in text and b"\nRssAnon:" not in text:
        return None  # A system that only imitates Linux may give the total alone.
    return _size(text, b"RssAnon", b"RssShmem")


def share(pid: int) -> Share | None:
    """See ``ProcessTable.share``. We charge anonymous and shared memory, and files it has
    written."""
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
    """Return the process's share of the pages that it can have written to itself, from ``smaps``.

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
