"""A file that has no name: no other user can open it, and it goes with its last descriptor."""

import os
from collections.abc import Callable

from cuprum._host import native
from cuprum._host.interrupts import ignoring


def nameless_file(purpose: str) -> native.OwnedFile:
    return native.above_standard_streams(_new_file(f"cuprum-{purpose}"))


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
