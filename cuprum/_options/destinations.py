"""Facts about the places that a run's output can go to, however each was named."""

import os
import stat
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from cuprum._engine.plan import Connection, FilePlan
from cuprum._host.files import status_of
from cuprum._host.system_errors import suppress_system_errors


class CallableSink(NamedTuple):
    """A callable that was given as a destination, in the shape of a writable object."""

    write: Callable[[bytes], object]


def unwrapped(destination: object) -> Any:
    """What is behind a destination: the number of a descriptor, or the file of ``file.write``."""
    if isinstance(destination, Connection):
        return destination.number
    if isinstance(destination, CallableSink):
        function: Any = destination.write
        is_method = getattr(function, "__name__", None) == "write"
        return getattr(function, "__self__", function) if is_method else function
    return destination


def identity_of(destination: object) -> object:
    """A value that is equal for two mentions of one place, as long as that place exists."""
    if isinstance(destination, FilePlan):
        return os.path.realpath(destination.path)
    if (status := status_behind(destination)) is not None:
        return status.st_dev, status.st_ino
    # Each mention of a bound method, such as ``digest.update``, is a new object.
    return id(getattr(unwrapped(destination), "__self__", unwrapped(destination)))


def is_own_stream(destination: object) -> bool:
    """Whether it is the stdout or the stderr of the program that uses us."""
    if (status := status_behind(destination)) is not None:
        return any(
            os.path.samestat(status, own) for own in filter(None, map(status_behind, (1, 2)))
        )
    streams = [sys.stdout, sys.stderr]
    streams += [getattr(stream, "buffer", None) for stream in streams]
    return any(unwrapped(destination) is stream for stream in streams)


def is_overwritten(destination: object) -> bool:
    """Whether each run replaces the contents of the destination."""
    if not isinstance(destination, FilePlan) or destination.append:
        return False
    status = status_behind(destination)
    return status is None or stat.S_ISREG(status.st_mode)


def is_fifo(place: object) -> bool:
    return (status := status_behind(place)) is not None and stat.S_ISFIFO(status.st_mode)


def status_behind(destination: object) -> os.stat_result | None:
    if isinstance(destination, FilePlan):
        return status_of(destination.path)
    with suppress_system_errors():
        if (descriptor := descriptor_behind(destination)) is not None:
            return os.fstat(descriptor)
    return None


def descriptor_behind(destination: object) -> int | None:
    file = unwrapped(destination)
    # Asking a SpooledTemporaryFile for its descriptor would move it to the disk.
    if isinstance(file, int) or hasattr(file, "rollover"):
        return file if isinstance(file, int) else None
    with suppress_system_errors(AttributeError, TypeError, ValueError):
        return int(file.fileno())
    return None
