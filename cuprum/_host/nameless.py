"""A file that has no name: no other user can open it, and it goes with its last descriptor."""

import os
from contextlib import suppress

from cuprum._host import native
from cuprum._host.system_errors import suppress_system_errors


def nameless_file(purpose: str) -> native.OwnedFile:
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
