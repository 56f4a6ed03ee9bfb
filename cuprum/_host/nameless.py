"""A file that has no name: no other user can open it, and it goes with its last descriptor."""

import os
import sys
from collections.abc import Callable

from cuprum._host import native
from cuprum._host.interrupts import ignoring

if sys.platform != "win32":
    import fcntl


def nameless_file(purpose: str) -> native.OwnedFile:
    """Its descriptor is above the standard streams, even if the host has closed one of those."""
    assert sys.platform != "win32"
    with _new_file(f"cuprum-{purpose}") as file:
        return _opened(fcntl.fcntl, file.fileno(), fcntl.F_DUPFD_CLOEXEC, 3)


def _new_file(name: str) -> native.OwnedFile:
    if create := getattr(os, "memfd_create", None):
        with ignoring(OSError):
            return _opened(create, name)
    # Not ``tempfile``, which takes a lock and is slow to import.
    path = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"{name}-{os.urandom(8).hex()}")
    try:
        return _opened(native.os.open, path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    finally:
        with ignoring(FileNotFoundError):
            os.unlink(path)


def _opened(call: Callable[..., int], *arguments: object) -> native.OwnedFile:
    return next(map(native.OwnedFile, native.opened(call, *arguments), ["r+"]))
