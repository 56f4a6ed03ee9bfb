"""The system's own threads, waits and descriptors, whatever the host has patched.

gevent and eventlet replace parts of the standard library with versions that switch between
greenlets. The supervisor has to keep a deadline while a greenlet computes, so it needs a real
thread and calls that really block. A second copy of a built-in module has the originals, whether
the patching came before our import or comes after it.
"""

import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec, module_from_spec
from io import FileIO
from itertools import chain, starmap
from types import ModuleType
from typing import TYPE_CHECKING, Any

if sys.platform != "win32":
    import fcntl

__all__ = ["os", "select", "thread", "time"]


def fresh_copy(name: str) -> ModuleType:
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


def opened(call: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """What ``call`` returns, as an iterator that makes the call when it is read.

    Python runs signal handlers just after a system call returns, so an exception from one can lose
    the descriptor in ``fd = os.open(...)``. In ``owned.extend(opened(os.open, ...))`` no bytecode
    runs between the call and the record of it.
    """
    return starmap(call, [arguments])


def opened_pair(call: Callable[[], tuple[int, int]]) -> Iterator[int]:
    return chain.from_iterable(opened(call))


class OwnedFile(FileIO):
    """A descriptor that may be closed twice, and closes quietly when the last thread drops it."""

    __del__ = FileIO.close


def above_standard_streams(file: OwnedFile) -> OwnedFile:
    """The file itself, or else a copy, and it is closed. Every descriptor that we keep needs this.

    A host that has closed a standard stream may take our file for it, or put another file in its
    place, which we would then use and close.
    """
    if sys.platform != "win32" and file.fileno() < 3:
        with file:
            copy = opened(fcntl.fcntl, file.fileno(), fcntl.F_DUPFD_CLOEXEC, 3)
            return next(map(OwnedFile, copy, [file.mode]))
    return file
