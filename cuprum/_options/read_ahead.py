"""Makes a file that Python has partly read safe to use as a child's stdin.

A file object reads more from its descriptor than it hands out, and keeps the surplus in a buffer. A
child that was given the descriptor would miss those bytes. If the file can seek, we move the
descriptor back. If it cannot, we can only check that the buffer is empty.
"""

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
