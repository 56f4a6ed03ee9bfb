"""Questions about paths and descriptors, and files that have no name.

All of this may run on the caller's thread, where a signal handler can raise ``TimeoutError`` at any
point. That is an ``OSError``, and ``os.path.exists`` and its relatives would swallow it. The
functions here let it through.
"""

import os
import sys
from collections.abc import Collection
from contextlib import suppress

from cuprum._host import native
from cuprum._host.signals import suppress_system_errors

_FD_SETSIZE, _POLL_WORKS = 1024, sys.platform == "linux"


def status_of(path: str, *, follow_links: bool = True) -> os.stat_result | None:
    """Like ``os.stat``, but return None if the file does not exist or cannot be reached."""
    with suppress_system_errors():
        return os.stat(path, follow_symlinks=follow_links)
    return None


def mode_of(path: str, *, follow_links: bool = True) -> int:
    """The file's mode, or 0 if it is missing, which fails all the tests of the ``stat`` module."""
    status = status_of(path, follow_links=follow_links)
    return 0 if status is None else status.st_mode


def directory_entry_of(path: str) -> tuple[object, str]:
    """Return a value that identifies the directory entry that ``path`` names. It need not exist.

    Two paths to one entry give equal values. Two links to one file do not.
    """
    directory, name = os.path.split(os.path.normcase(path))
    status = status_of(directory)
    return directory if status is None else (status.st_dev, status.st_ino), name


def is_readable(descriptor: int, seconds: float = 0) -> bool:
    """Whether a read would return at once, with data or with the end of the file."""
    return bool(ready_among([descriptor], seconds))


def is_writable(descriptor: int, seconds: float = 0) -> bool:
    """Whether a write would return at once, if only to fail because the reader has left."""
    return bool(ready_among([descriptor], seconds, writing=True))


def ready_among(descriptors: list[int], seconds: float, writing: bool = False) -> Collection[int]:
    """Wait up to ``seconds`` for any of the descriptors to be ready, and return those that are.

    On macOS, ``poll`` does not work on a terminal, and does not tell that a FIFO's writer has left
    without writing. So we prefer ``select`` there, though it cannot take a high-numbered one.
    """
    if sys.platform != "win32" and (_POLL_WORKS or max(descriptors) >= _FD_SETSIZE):
        poller = native.select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, native.select.POLLOUT if writing else native.select.POLLIN)
        return dict(poller.poll(seconds * 1000))
    readers, writers = ([], descriptors) if writing else (descriptors, [])
    return native.select.select(readers, writers, [], seconds)[writing]


def nameless_file(purpose: str) -> native.OwnedFile:
    """Create a temporary file that has no name, and is deleted when its last descriptor closes.

    No other user can open it. ``purpose`` only labels it, for whoever lists our open files.
    """
    name = f"cuprum-{purpose}"
    if create := getattr(os, "memfd_create", None):
        with suppress_system_errors():
            return native.owned(create(name), "r+")
    # We do without ``tempfile``, which takes a lock and is slow to import.
    path = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"{name}-{os.urandom(8).hex()}")
    try:
        return native.owned(native.os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+")
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)
