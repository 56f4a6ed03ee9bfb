"""A file object reads more from its descriptor than it hands out, and a child would miss that."""

import codecs
import io
import os
import stat
from contextlib import suppress
from typing import Any


def put_back(file: Any, descriptor: int) -> bool:
    """Move the descriptor to where the caller has got to. False if that cannot be done.

    No data is lost to the caller either way.
    """
    if os.isatty(descriptor):
        return True  # A read from a terminal brings one line at most.
    reader: Any = getattr(file, "reader", file)
    if isinstance(reader, codecs.StreamReader) and _holds_text(reader):
        return False  # Its ``tell`` is that of the file below it.
    if not hasattr(file, "seek") or not hasattr(file, "tell"):
        return True
    is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)  # On Windows it claims to be seekable.
    if not is_pipe and (not hasattr(file, "seekable") or file.seekable()):
        return _seek_back(file, descriptor)
    if isinstance(file, io.TextIOWrapper):
        return not _has_decoded(file) and not _holds_bytes(file.buffer)
    return not _holds_bytes(file)


def _seek_back(file: Any, descriptor: int) -> bool:
    try:
        position = file.tell()
        file.seek(0, os.SEEK_END)  # A short seek would only move within the buffer.
        file.seek(position)
    except TimeoutError:  # It comes from a signal handler.
        raise
    except OSError:  # A text file cannot tell its position after ``next``.
        return False
    # A text file keeps the state of its decoder above the first 64 bits.
    return bool(position % 2**64 == os.lseek(descriptor, 0, os.SEEK_CUR))


def _holds_text(reader: Any) -> bool:
    return bool(reader.bytebuffer or reader.charbuffer or reader.linebuffer)


def _has_decoded(file: io.TextIOWrapper) -> bool:
    """It does not say how much text it holds, but it refuses a new encoding if it may hold any."""
    with suppress(io.UnsupportedOperation):
        file.reconfigure(encoding=file.encoding, errors=file.errors)
        return False
    return True


def _holds_bytes(file: object) -> bool:
    if not isinstance(file, io.BufferedReader):
        return False
    # With an empty buffer ``peek`` would read, so for a moment the raw file has nothing to give.
    overrides = file.raw.__dict__
    try:
        overrides["readinto"] = lambda _: None
        return bool(file.peek())
    finally:
        overrides.pop("readinto", None)
