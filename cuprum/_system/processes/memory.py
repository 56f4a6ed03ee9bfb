"""How much memory a Linux process holds, and of which kinds."""

import re

from cuprum._system.processes.proc_files import live_directory, read
from cuprum._system.processes.table import Share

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
