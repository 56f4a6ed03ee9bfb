"""Asks whether a read or a write of one POSIX descriptor would return at once."""

import sys

from cuprum._host import native

_FD_SETSIZE = 1024


def is_readable(descriptor: int, seconds: float = 0) -> bool:
    """With data, or with the end."""
    return _is_ready(descriptor, False, seconds)


def is_writable(descriptor: int, seconds: float = 0) -> bool:
    """Also if the write would fail, because the reader has left."""
    return _is_ready(descriptor, True, seconds)


def _is_ready(descriptor: int, writing: bool, seconds: float) -> bool:
    """On macOS only ``select`` works on a terminal, or tells that a FIFO's writer has left without
    writing. It cannot take a high number, though, so those get ``poll``."""
    if sys.platform != "win32" and descriptor >= _FD_SETSIZE:
        poller = native.select.poll()
        poller.register(descriptor, native.select.POLLOUT if writing else native.select.POLLIN)
        return bool(poller.poll(seconds * 1000))
    readers, writers = ([], [descriptor]) if writing else ([descriptor], [])
    return any(native.select.select(readers, writers, [], seconds))
