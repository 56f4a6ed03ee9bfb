"""Asks whether a read of one POSIX descriptor would return at once, with data or with the end."""

import sys

from cuprum._host import native

_FD_SETSIZE = 1024


def is_readable(descriptor: int, seconds: float = 0) -> bool:
    """On macOS only ``select`` works on a terminal, or tells that a FIFO's writer has left without
    writing. It cannot take a high number, though, so those get ``poll``."""
    if sys.platform != "win32" and descriptor >= _FD_SETSIZE:
        poller = native.select.poll()
        poller.register(descriptor, native.select.POLLIN)
        return bool(poller.poll(seconds * 1000))
    return bool(native.select.select([descriptor], [], [], seconds)[0])
