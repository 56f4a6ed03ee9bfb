"""The system's own threads, waits and descriptors, whatever the host has patched.

gevent and eventlet replace parts of the standard library with versions that switch between
greenlets. The supervisor has to keep a deadline while a greenlet computes, so it needs a real
thread and calls that really block. A second copy of a built-in module has the originals, whether
the patching came before our import or comes after it.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec, module_from_spec
from io import FileIO
from types import ModuleType
from typing import TYPE_CHECKING

if sys.platform != "win32":
    import fcntl

__all__ = ["os", "select", "thread", "time"]


def fresh_copy(name: str) -> ModuleType:
    """Load a module again, outside ``sys.modules``, where no patching can find it."""
    spec = find_spec(name)
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import _thread as thread
    import os
    import select
    import time
else:
    thread, select, time = map(fresh_copy, ("_thread", "select", "time"))
    os = sys.modules["nt" if sys.platform == "win32" else "posix"]  # Only ``os`` is ever patched.


signal_handler: Callable[[int], object] = sys.modules["_signal"].getsignal
"""Like ``signal.getsignal``, which tries to make an enum of the handler. To word its failure, it
takes the handler's ``repr``, and that of asyncio's costs as much as a tenth of a short run."""


class OwnedFile(FileIO):
    """A descriptor that may be closed twice, and closes quietly when the last thread drops it."""

    __del__ = FileIO.close


def owned(descriptor: int, mode: str = "r") -> OwnedFile:
    """Take charge of a descriptor that we mean to keep, and move it above 2 if need be.

    A host that has closed a standard stream may take our file for it, or put another file in its
    place, which we would then use and close.
    """
    file = OwnedFile(descriptor, mode)
    if sys.platform != "win32" and descriptor < 3:
        with file:
            return OwnedFile(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3), mode)
    return file
