"""The system's own threads, waits and descriptors, whatever the user's program has patched.

gevent and eventlet replace parts of the standard library with versions that switch between
greenlets. The supervisor has to keep a deadline while a greenlet computes, so it needs a real
thread and calls that really block. Use ``native.thread``, ``native.select``, ``native.time`` and
``native.os`` for those. The first three are second copies of built-in modules, which have the
original functions whether the patching came before our import or comes after it.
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
    # The patches go into ``os``, and never into the built-in module that it takes its calls from.
    os = sys.modules["nt" if sys.platform == "win32" else "posix"]


signal_handler: Callable[[int], object] = sys.modules["_signal"].getsignal
"""A quicker ``signal.getsignal``. The public function tries to convert the handler to an enum, and
when that fails it builds an error message from the handler's ``repr``. For asyncio's handler, that
costs as much as a tenth of a short run."""


class OwnedFile(FileIO):
    """A descriptor that is safe to close twice, and closes with no warning when it is dropped.

    Threads can therefore share one without agreeing on which of them is to close it.
    """

    __del__ = FileIO.close


def owned(descriptor: int, mode: str = "r") -> OwnedFile:
    """Take charge of a descriptor that we mean to keep, and move it above 2 if need be.

    If the user's program has closed a standard stream, a new descriptor can get that stream's
    number. The program might then print into our file. Or it might put another file at that number,
    which we would go on to use and close.
    """
    file = OwnedFile(descriptor, mode)
    if sys.platform != "win32" and descriptor < 3:
        with file:
            return OwnedFile(fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3), mode)
    return file
