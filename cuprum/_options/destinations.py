"""Answers questions about the files and objects that a caller gives as a run's streams.

A *destination* is a place that output goes to. It may be a path (a ``FilePlan``), a descriptor (a
number or a ``Connection``), a writable object or a callable. One file can be named in several of
these ways, so the first half of this module looks behind the name, to the file itself.

The second half is about input: it makes a file that Python has partly read safe to give to a child.
"""

import codecs
import io
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from cuprum._engine.plan import Connection, FilePlan
from cuprum._host.files import status_of
from cuprum._host.signals import suppress_system_errors


class CallableSink(NamedTuple):
    """A callable that was given as a destination, in the shape of a writable object."""

    write: Callable[[bytes], object]


def unwrapped(destination: object) -> Any:
    """Strip our own wrappers from a destination.

    A ``Connection`` gives its descriptor number. A ``CallableSink`` gives its callable or, if that
    is a method such as ``file.write``, the object that the method belongs to.
    """
    if isinstance(destination, Connection):
        return destination.number
    if isinstance(destination, CallableSink):
        function: Any = destination.write
        is_method = getattr(function, "__name__", None) == "write"
        return getattr(function, "__self__", function) if is_method else function
    return destination


def identity_of(destination: object) -> object:
    """A key that is equal for two destinations that lead to the same file or object.

    The key is valid only while that file or object exists, since inodes and ids are reused.
    """
    if isinstance(destination, FilePlan):
        return os.path.realpath(destination.path)
    if (status := status_behind(destination)) is not None:
        return status.st_dev, status.st_ino
    # Each mention of a bound method, such as ``digest.update``, is a new object.
    return id(getattr(unwrapped(destination), "__self__", unwrapped(destination)))


def is_own_stream(destination: object) -> bool:
    """Whether the destination is the stdout or the stderr of the user's program."""
    if (status := status_behind(destination)) is not None:
        own = filter(None, map(status_behind, (1, 2)))
        return any(os.path.samestat(status, each) for each in own)
    streams = [sys.stdout, sys.stderr]
    streams += [getattr(stream, "buffer", None) for stream in streams]
    return any(unwrapped(destination) is stream for stream in streams)


def is_overwritten(destination: object) -> bool:
    """Whether each run replaces the contents of the destination.

    That is true of a path that is not appended to, if it names a regular file or none yet.
    """
    if not isinstance(destination, FilePlan) or destination.append:
        return False
    status = status_behind(destination)
    return status is None or stat.S_ISREG(status.st_mode)


def is_fifo(place: object) -> bool:
    return (status := status_behind(place)) is not None and stat.S_ISFIFO(status.st_mode)


def status_behind(destination: object) -> os.stat_result | None:
    """The ``stat`` of the file that a destination leads to, or None if it leads to no file."""
    if isinstance(destination, FilePlan):
        return status_of(destination.path)
    with suppress_system_errors():
        if (descriptor := descriptor_behind(destination)) is not None:
            return os.fstat(descriptor)
    return None


def descriptor_behind(destination: object) -> int | None:
    """The descriptor that a destination uses, or None if it has none."""
    file = unwrapped(destination)
    # Asking a SpooledTemporaryFile for its descriptor would move it to the disk.
    if isinstance(file, int) or hasattr(file, "rollover"):
        return file if isinstance(file, int) else None
    with suppress_system_errors(AttributeError, TypeError, ValueError):
        return int(file.fileno())
    return None


# Giving a partly read file to a child as its stdin
#
# A file object reads more from its descriptor than it hands out, and keeps the surplus in a buffer.
# A child that was given the descriptor would miss those bytes. If the file can seek, we move the
# descriptor back. If it cannot, we can only check that the buffer is empty.


def undo_read_ahead(file: Any, descriptor: int) -> bool:
    """Make the descriptor's next byte the first one that the caller has not yet read from ``file``.

    Return False if that cannot be done, so that a child would miss data. The caller can go on
    reading from ``file`` either way, and loses nothing.
    """
    if os.isatty(descriptor):
        return True  # A read from a terminal brings one line at most.
    reader: Any = getattr(file, "reader", file)
    if isinstance(reader, codecs.StreamReader) and _holds_text(reader):
        # Its ``tell`` reports the file below it, so we cannot learn where the caller has got to.
        return False
    if not hasattr(file, "seek") or not hasattr(file, "tell"):
        return True
    # On Windows a pipe claims to be seekable, so the file object cannot be trusted on this.
    is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
    if not is_pipe and (not hasattr(file, "seekable") or file.seekable()):
        return _seek_back(file, descriptor)
    if isinstance(file, io.TextIOWrapper):
        return not _has_decoded(file) and not _holds_bytes(file.buffer)
    return not _holds_bytes(file)


def _seek_back(file: Any, descriptor: int) -> bool:
    """Empty a seekable file's buffer. Return whether the descriptor is at the caller's position."""
    try:
        position = file.tell()
        file.seek(0, os.SEEK_END)  # A short seek would only move within the buffer.
        file.seek(position)
    except TimeoutError:
        raise  # It is an OSError too, but a signal handler raised it, and the caller must get it.
    except OSError:  # A text file cannot tell its position after ``next``.
        return False
    # A text file keeps the state of its decoder above the first 64 bits.
    return bool(position % 2**64 == os.lseek(descriptor, 0, os.SEEK_CUR))


def _holds_text(reader: Any) -> bool:
    """Whether a ``codecs.StreamReader`` has read data that it has not yet handed out."""
    return bool(reader.bytebuffer or reader.charbuffer or reader.linebuffer)


def _has_decoded(file: io.TextIOWrapper) -> bool:
    """Whether the text file may hold decoded text that it has not handed out.

    There is no way to ask. But in just that case it refuses ``reconfigure``, so we try that.
    """
    with suppress(io.UnsupportedOperation):
        file.reconfigure(encoding=file.encoding, errors=file.errors)
        return False
    return True


def _holds_bytes(file: object) -> bool:
    """Whether a binary file has unread bytes in its buffer. This reads nothing from the system."""
    if not isinstance(file, io.BufferedReader):
        return False
    # ``peek`` shows the buffer, but if that is empty it reads, and could block. So for a moment we
    # make the raw file answer that it has no data.
    overrides = file.raw.__dict__
    try:
        overrides["readinto"] = lambda _: None
        return bool(file.peek())
    finally:
        overrides.pop("readinto", None)
