"""Writes output to the caller's objects, losing nothing to one that is slow or non-blocking."""

import codecs
import io
import os
import select
import stat
import sys
from collections import defaultdict
from contextlib import suppress
from inspect import iscoroutine
from itertools import count
from typing import Any

from cuprum._engine.errors import CannotWrite
from cuprum._engine.shared import Buffer
from cuprum._host import native
from cuprum._host.files import is_writable
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import do_nothing
from cuprum._io.lines import Lines, WholeLines, next_lines
from cuprum._io.subscription import Subscription
from cuprum._options.destinations import descriptor_behind, identity_of
from cuprum._options.settings import Settings
from cuprum._options.values import Line

_LONGEST_LABELLED_LINE = 1 << 20  # A longer one is echoed in parts, each a line of its own.
_LONGEST_SHARED_LINE = 64 << 20  # A longer one is passed on in parts.


class Sink:
    """One of the user's writable objects, as the callback thread writes to it.

    Several pipes of a run may lead to one sink. They are told apart by a number, the ``source``.
    """

    def __init__(
        self, writer: Any, settings: Settings, name: str, text: bool = False, prefix: str = ""
    ) -> None:
        """``name`` is what an error calls it, unless it is an open file with a path of its own.

        With a ``prefix``, it writes only whole lines, and puts that before each.
        """
        is_file = isinstance(writer, int | io.IOBase) and descriptor_behind(writer) is not None
        path = getattr(writer, "name", None) if is_file else None
        self._name = (path if isinstance(path, str) else name) if is_file else None
        """None if it is the user's own code, whose exceptions we pass on as they are."""
        self._descriptor = writer_for(writer)
        if isinstance(writer, int):
            writer = io.FileIO(writer, "w", closefd=False)
        text = text or isinstance(writer, io.TextIOBase) or bool(getattr(writer, "encoding", None))
        self._text_layer: io.TextIOWrapper | None = None
        if type(writer) is io.TextIOWrapper:
            # We write beneath the text layer, so that bytes in its own encoding pass unchanged.
            self._text_layer, writer = writer, writer.buffer
            ours, theirs = map(codecs.lookup, (settings.encoding, self._text_layer.encoding))
            text = ours.name != theirs.name or bool(prefix)
        self._writer = writer
        self._decoders: dict[int, codecs.IncrementalDecoder] | None = None
        if text:
            self._decoders = defaultdict(settings.decoder)
        self._prefix = prefix
        self._lines: dict[int, WholeLines[str]] = defaultdict(
            lambda: WholeLines("\n", _LONGEST_LABELLED_LINE)
        )
        self._unwritten: Any = b""
        self._unflushed = False

    def put(self, source: int, data: bytes, is_last: bool) -> None:
        """Only after ``push`` has returned True."""
        if self._decoders is None:
            self._queue(data)
            return
        text = self._decoders[source].decode(data, final=is_last)
        if self._prefix and (text := self._lines[source].take(text, is_last)):
            body = text.removesuffix("\n").replace("\n", f"\n{self._prefix}")
            text = f"{self._prefix}{body}\n"
        self.put_text(text, "replace")

    def put_text(self, text: str, errors: str) -> None:
        layer = self._text_layer
        self._queue(text if layer is None else text.encode(layer.encoding, errors))

    def _queue(self, data: Any) -> None:
        if self._descriptor is None:
            self._unwritten = data
        else:
            self._descriptor.unwritten = data

    def push(self) -> bool:
        """False if the writer is full, and has to be tried again."""
        try:
            if self._descriptor is not None:
                return self._descriptor.push()
            if self._unwritten and self._text_layer is not None:
                self._text_layer.flush()  # What the caller printed comes first.
            while self._unwritten:
                self._unflushed = True
                if not self._write_some():
                    return False
            if self._unflushed and hasattr(self._writer, "flush"):
                self._writer.flush()
            self._unflushed = False
        except BlockingIOError:
            return False
        except OSError as error:
            if self._name is None or error.errno is None:
                raise
            raise CannotWrite(self._name, error.errno) from None
        return True

    def close(self) -> None:
        """Give up what has not been written. The writer stays open, since it is the user's."""
        if self._descriptor is not None:
            self._descriptor.close()

    def _write_some(self) -> bool:
        data, self._unwritten = self._unwritten, b""
        try:
            taken = refuse_coroutine("a sink", self._writer.write(data))
        except BlockingIOError as error:
            self._unwritten = data[getattr(error, "characters_written", 0) :]
            return False
        if isinstance(self._writer, io.RawIOBase):  # Only these may take a part, or nothing.
            self._unwritten = data[taken or 0 :]
            return bool(taken)
        return True


class SharedOutput:
    """What the runs of one batch know of each other's writes. They all write from one thread."""

    def __init__(self) -> None:
        self.open_lines: dict[object, object] = {}
        """Each log whose last line lacks its ending, with the pipe that wrote that line."""
        self.copying_spool: object | None = None
        """The run that is copying its spooled data out. The others wait until it has finished."""


class SharedSink(Sink):
    """A log that other runs of a batch may write to as well, so it is given whole lines."""

    def __init__(
        self, writer: Any, settings: Settings, name: str, shared: SharedOutput, text: bool = False
    ) -> None:
        super().__init__(writer, settings, name, text)
        self._open_lines = shared.open_lines
        self._destination = identity_of(writer)
        self._identity = object()
        # The second of two has no byte-order mark.
        self._newline = "\n\n".encode(settings.encoding)[len("\n".encode(settings.encoding)) :]
        self._pipes: dict[int, WholeLines[bytes]] = defaultdict(
            lambda: WholeLines(self._newline, _LONGEST_SHARED_LINE)
        )

    def put(self, source: int, data: bytes, is_last: bool) -> None:
        if data := self._pipes[source].take(data, is_last):
            # A last line with no ending gets one only when another run would continue it. So the
            # output stays exact wherever a run turns out to be the only writer.
            me = self._identity, source
            if self._open_lines.pop(self._destination, me) != me:
                data = self._newline + data
            if not data.endswith(self._newline):
                self._open_lines[self._destination] = me
        super().put(source, data, is_last)
        self.push()  # At once, so that the order of the writes is the one that we have noted.


class LineTooLong(Exception):
    """A line for ``on_line`` passed ``max_output``."""


class LineCallback:
    """Calls ``on_line`` for the lines of one pipe.

    It has a buffer of its own, because secrets are masked before the output is split. One that is
    wrapped over two lines could not be recognised afterwards.
    """

    def __init__(self, settings: Settings, stream: Any, label: str | None) -> None:
        self._on_line = settings.on_line
        self._stream = stream
        self._label = label
        self._buffer = Buffer()
        self._order = count()
        self._lines = Lines(Subscription(self._buffer, settings, do_nothing))

    def put(self, data: bytes, is_last: bool) -> None:
        assert self._on_line is not None
        if data:
            self._buffer.append(next(self._order), data)
        self._buffer.closed = is_last
        while texts := next_lines([self._lines]):
            for text in texts:
                line = Line(text)
                line.stream, line.label = self._stream, self._label
                if (returned := self._on_line(line)) is not None:
                    refuse_coroutine("on_line", returned)
        self._buffer.drop_before(self._lines.source.cursor.needed)
        if self._lines.overflowed:
            raise LineTooLong


def refuse_coroutine(what: str, returned: Any) -> Any:
    """A lambda around an async function looks like any other, and would do nothing."""
    if iscoroutine(returned):
        returned.close()
        raise TypeError(f"{what} returned a coroutine, but it is called and not awaited")
    return returned


# Writes to a pipe, a socket or a terminal without ever waiting for whoever reads it.
#
# The usual way, ``O_NONBLOCK``, is closed to us. That flag belongs to every process that shares the
# descriptor, and the user's shell and our own ``print`` would start to fail. So we ask whether
# there is room, and then write no more than is sure to fit.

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
