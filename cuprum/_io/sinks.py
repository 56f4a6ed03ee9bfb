"""Writes output to the caller's objects, losing nothing to one that is slow or non-blocking."""

import codecs
import io
from collections import defaultdict
from inspect import iscoroutine
from itertools import count
from typing import Any

from cuprum._engine.buffer import Buffer
from cuprum._engine.errors import CannotWrite
from cuprum._host.callbacks import do_nothing
from cuprum._io.descriptors import writer_for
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
