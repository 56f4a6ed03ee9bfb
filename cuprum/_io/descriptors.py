"""Writes to a pipe, a socket or a terminal without ever waiting for whoever reads it.

The usual way, ``O_NONBLOCK``, is closed to us. That flag belongs to every process that shares the
descriptor, and the user's shell and our own ``print`` would start to fail. So we ask whether there
is room, and then write no more than is sure to fit.
"""

import io
import os
import select
import stat
import sys
from contextlib import suppress
from typing import Any

from cuprum._host import native
from cuprum._host.files import is_writable
from cuprum._host.system_errors import suppress_system_errors

_SURE_TO_FIT = getattr(select, "PIPE_BUF", 512)
# A reader that has just made room will usually make more at once, and is worth this many seconds.
_WAIT_FOR_A_BUSY_READER = 0.001

_unfinished: "dict[tuple[int, int, int], DescriptorWriter]" = {}
"""By thread, device and inode: the writer that found its pipe full part of the way through."""


class DescriptorWriter:
    """One sink's way to a descriptor. For the thread that runs the callbacks."""

    def __init__(self, descriptor: int, status: os.stat_result, owner: Any) -> None:
        """``owner`` is the Python file, if any, whose buffered text has to go out before ours."""
        self.unwritten = b""
        self._descriptor = descriptor
        self._file = status.st_dev, status.st_ino
        self._owner = owner
        self._position = 0
        self._terminal = _reopen_terminal(descriptor)

    def push(self) -> bool:
        """Write what there is room for. True once nothing is left."""
        if not self.unwritten:
            return True
        # Another run on this thread may have stopped in the middle of a line. We finish its write
        # for it, since it may be a task that cannot run until we return.
        ahead = _unfinished.get((native.thread.get_ident(), *self._file), self)
        return (ahead is self or ahead.write_unwritten()) and self.write_unwritten()

    def close(self) -> None:
        """Give up what has not been written."""
        self.unwritten, self._position = b"", 0
        for key, writer in _unfinished.copy().items():
            if writer is self:
                del _unfinished[key]

    def write_unwritten(self) -> bool:
        wait = 0.0
        with suppress(BlockingIOError):  # The descriptor may be a non-blocking one after all.
            while self._position < len(self.unwritten) and is_writable(self._descriptor, wait):
                if self._owner is not None and not wait:
                    self._owner.flush()
                self._write_a_piece()
                wait = _WAIT_FOR_A_BUSY_READER
        if self._position < len(self.unwritten):
            _unfinished[native.thread.get_ident(), *self._file] = self
            return False
        self.close()
        return True

    def _write_a_piece(self) -> None:
        """A pipe takes a piece whole, so ending it with a line keeps other processes out of one."""
        start, limit = self._position, self._position + _SURE_TO_FIT
        end = (
            limit if limit >= len(self.unwritten) else self.unwritten.rfind(b"\n", start, limit) + 1
        )
        descriptor = self._descriptor if self._terminal is None else self._terminal.fileno()
        piece = self.unwritten[start : end or limit]
        # A signal handler most often runs just as a write returns. If it raises, the piece has to
        # count as written, or it would be printed again while the run ends.
        self._position += len(piece)
        try:
            self._position = start + native.os.write(descriptor, piece)
        except BlockingIOError:
            self._position = start
            raise


def writer_for(destination: Any) -> DescriptorWriter | None:
    """None if writing to it never waits for a reader, or if it is more than a plain descriptor."""
    if sys.platform == "win32":  # It cannot tell whether a pipe has room.
        return None
    if isinstance(destination, int):
        descriptor, owner = destination, None
    else:
        binary = destination.buffer if type(destination) is io.TextIOWrapper else destination
        if not isinstance(binary.raw if type(binary) is io.BufferedWriter else binary, io.FileIO):
            return None
        descriptor, owner = destination.fileno(), destination
    status = os.fstat(descriptor)
    has_reader = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
    return (
        DescriptorWriter(descriptor, status, owner) if has_reader or os.isatty(descriptor) else None
    )


def _reopen_terminal(descriptor: int) -> native.OwnedFile | None:
    """A terminal says that it has room even for one byte. But it has a name, so we can open it
    again and make our own copy non-blocking."""
    if sys.platform != "win32":
        with suppress_system_errors():
            # The name of a pseudo-terminal's master would open a new one.
            if "ptmx" not in (name := os.ttyname(descriptor)):
                flags = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK
                return native.owned(os.open(name, flags), "w")
    return None
