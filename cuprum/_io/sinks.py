"""Writes output to the user's files and objects, and calls ``on_line``.

A *writer* is what the user gave us: a file, a descriptor, or any object with ``write``. A ``Sink``
wraps one writer, and holds the chunk that the writer has yet to take. ``put`` gives the sink a
chunk, and ``push`` writes as much of it as the writer has room for. So a writer that is slow or
non-blocking loses nothing, and a full pipe does not block the thread that runs the callbacks.

A writer or ``on_line`` may be async. ``push`` then leaves the coroutine that it got in ``awaited``,
and makes no more calls until ``Delivery.await_sinks`` has taken that.
"""

import codecs
import io
import os
import select
import stat
import sys
from abc import ABC, abstractmethod
from codecs import IncrementalDecoder
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from functools import partial
from inspect import isawaitable, iscoroutine
from itertools import count, islice
from typing import Any

from cuprum._engine.errors import CannotWrite
from cuprum._engine.shared import Buffer
from cuprum._host import native
from cuprum._host.files import is_writable
from cuprum._host.signals import suppress_system_errors
from cuprum._host.threads import do_nothing
from cuprum._io.lines import PLAIN, Lines, WholeLines, take_lines
from cuprum._io.subscription import Subscription
from cuprum._options.checks import has_async
from cuprum._options.destinations import descriptor_behind, identity_of
from cuprum._options.settings import Settings
from cuprum._options.values import Line
from cuprum._results.text import Colours

# A line for a log that the runs of a batch share is held back until it is whole, or this long.
_LONGEST_SHARED_LINE = 64 << 20
_LINES_AT_A_TIME = 512
"""After so many calls of ``on_line``, we see whether it is time to let other work go first."""


class Receiver(ABC):
    """What ``Delivery`` needs of a sink, and of the caller of ``on_line``."""

    awaited: Awaitable[object] | None = None
    is_full = False
    """Whether the latest ``push`` stopped for want of room, so that there is no hurry to retry."""
    destination: object = None
    """The same for all the runs of a batch that use the same writer or callback."""

    @abstractmethod
    def push(self) -> bool:
        """Pass on some of what is held, and return True if nothing is left."""

    def close(self) -> None:
        """Give up what has not been passed on. A writer stays open, since it is the user's."""
        if iscoroutine(self.awaited):
            self.awaited.close()


class Sink(Receiver):
    """One of the user's writers, with the output that it has yet to take.

    Only the thread that runs the callbacks uses it. Several pipes of a run may lead to one sink.
    They are told apart by a number, the ``source``, since each needs its own decoder.
    """

    def __init__(self, writer: Any, settings: Settings, name: str, text: bool = False) -> None:
        """``name`` is what error messages call a file that has no path of its own.

        ``text`` says that the writer takes text, whatever it looks like.
        """
        is_file = isinstance(writer, int | io.IOBase) and descriptor_behind(writer) is not None
        path = getattr(writer, "name", None) if is_file else None
        self._name = (path if isinstance(path, str) else name) if is_file else None
        """The name for error messages. It is None if the writer is the user's own code and not a
        real file. We then pass its exceptions on unchanged."""
        self._descriptor = writer_for(writer)
        if isinstance(writer, int):
            writer = io.FileIO(writer, "w", closefd=False)
        text = text or isinstance(writer, io.TextIOBase) or bool(getattr(writer, "encoding", None))
        self._text_layer: io.TextIOWrapper | None = None
        if type(writer) is io.TextIOWrapper:
            # We write beneath the text layer, so that bytes in its own encoding pass unchanged.
            self._text_layer, writer = writer, writer.buffer
            ours, theirs = map(codecs.lookup, (settings.encoding, self._text_layer.encoding))
            text = ours.name != theirs.name
        self._writer = writer
        # A StreamWriter's ``write`` only buffers, and it is ``drain`` that waits for the reader.
        drains = has_async(writer, "drain") and not has_async(writer, "write")
        self._flush = getattr(writer, "drain" if drains else "flush", do_nothing)
        self._decoders = defaultdict[int, IncrementalDecoder](settings.decoder) if text else None
        self._unwritten: Any = b""
        self._unflushed = False

    def put(self, source: int, data: bytes, is_last: bool) -> None:
        """Give the sink its next chunk.

        The sink holds only one chunk, so ``push`` must have returned True since the last call.
        """
        if self._decoders is None:
            self._queue(data)
        else:
            self.put_text(self._decoders[source].decode(data, final=is_last), "replace")

    def put_text(self, text: str, errors: str) -> None:
        layer = self._text_layer
        self._queue(text if layer is None else text.encode(layer.encoding, errors))

    def _queue(self, data: Any) -> None:
        if self._descriptor is None:
            self._unwritten = data
        else:
            self._descriptor.unwritten = data

    def push(self) -> bool:
        try:
            self.is_full = not (self._descriptor.push() if self._descriptor else self._write())
        except BlockingIOError:
            self.is_full = True
        except OSError as error:
            if self._name is None or error.errno is None:
                raise
            raise CannotWrite(self._name, error.errno) from None
        return not self.is_full and self.awaited is None

    def close(self) -> None:
        super().close()
        if self._descriptor is not None:
            self._descriptor.close()

    def _write(self) -> bool:
        """Call the writer's ``write``, and then its ``flush``. Return False if it is full."""
        if self._unwritten and self._text_layer is not None:
            self._text_layer.flush()  # What the caller printed comes first.
        while self._unwritten:
            # We forget the data first, so that it is not written twice if ``write`` raises.
            data, self._unwritten, self._unflushed = self._unwritten, b"", True
            try:
                taken = self._note(self._writer.write(data))
            except BlockingIOError as error:
                self._unwritten = data[getattr(error, "characters_written", 0) :]
                raise
            if isinstance(self._writer, io.RawIOBase):  # Only these may take a part, or nothing.
                self._unwritten = data[taken or 0 :]
                if not taken:
                    return False
        if self._unflushed and self.awaited is None:
            self._note(self._flush())
            self._unflushed = False
        return True

    def _note(self, returned: Any) -> Any:
        self.awaited = returned if isawaitable(returned) else None
        return returned


class SharedOutput:
    """What the runs of one batch know of each other's writes.

    The batch calls the sinks of all its runs from one thread.
    """

    def __init__(self) -> None:
        self.open_lines: dict[object, object] = {}
        """Maps each destination whose last line has no ending yet to the sink and pipe that wrote
        that line."""
        self.copying_spool: object | None = None
        """The spool that is being copied out, if any. Other runs wait until that has finished."""
        self.locks: dict[object, Any] = {}
        """For each async destination, the lock by which the runs take turns to await it."""


class SharedSink(Sink):
    """A sink whose writer other runs of a batch may use too. It writes only whole lines."""

    def __init__(
        self, writer: Any, settings: Settings, name: str, shared: SharedOutput, text: bool = False
    ) -> None:
        super().__init__(writer, settings, name, text)
        self._open_lines = shared.open_lines
        self.destination = identity_of(writer)
        self._identity = object()
        # We need a newline in this encoding, but UTF-16 would put a byte-order mark before it. So
        # we encode two newlines, and keep the second.
        self._newline = "\n\n".encode(settings.encoding)[len("\n".encode(settings.encoding)) :]
        new_pipe = partial(WholeLines, self._newline, _LONGEST_SHARED_LINE)
        self._pipes: dict[int, WholeLines[bytes]] = defaultdict(new_pipe)
        self._colours = defaultdict[int, Colours](Colours) if text else None
        """Only ``echo``, which is for a person to read, has colour codes added."""

    def put(self, source: int, data: bytes, is_last: bool) -> None:
        if data := self._pipes[source].take(data, is_last):
            if self._colours is not None:  # Latin-1 carries any bytes there and back.
                data = self._colours[source].confined(data.decode("latin-1")).encode("latin-1")
            # A last line with no ending gets one only when another run would continue it. So the
            # output stays exact wherever a run turns out to be the only writer.
            me = self._identity, source
            if self._open_lines.pop(self.destination, me) != me:
                data = self._newline + data
            if not data.endswith(self._newline):
                self._open_lines[self.destination] = me
        super().put(source, data, is_last)
        # We write at once, so that the writes happen in the order that ``_open_lines`` assumes.
        self.push()


class LineCallback(Receiver):
    """Calls ``on_line`` for the lines of one pipe.

    It has a buffer of its own, which holds the masked output. Secrets have to be masked before the
    output is split, since a secret that spans two lines could not be recognised afterwards.
    """

    def __init__(self, settings: Settings, stream: Any, label: str | None) -> None:
        self._on_line: Any = settings.on_line
        self.destination = identity_of(self._on_line)
        self._stream = stream
        self._label = label
        self._buffer = Buffer()
        self._order = count()
        self._lines = Lines(Subscription(self._buffer, settings, do_nothing))
        self._due: Iterator[Line] | None = None
        """The lines for the next ``push``. It is None once all that was ``put`` has been split."""

    def put(self, data: bytes, is_last: bool) -> None:
        if data:
            self._buffer.append(next(self._order), data)
        self._buffer.closed, self._due = is_last, iter(())

    def push(self) -> bool:
        if self._due is None or self.awaited is not None:
            return self._due is None
        on_line, stream, label = self._on_line, self._stream, self._label
        for line in self._due:
            line.stream = stream
            line.label = label
            if (returned := on_line(line)) is not None and isawaitable(returned):
                self.awaited = returned
                return False
        texts = take_lines(PLAIN, [self._lines])
        self._due = None if texts is None else map(Line, islice(texts, _LINES_AT_A_TIME))
        self._buffer.drop_before(self._lines.source.cursor.needed)
        return self._due is None


_SURE_TO_FIT = getattr(select, "PIPE_BUF", 512)
"""A pipe that reports room takes this many bytes without blocking, and in one piece."""
# A reader that has just made room will usually make more at once, so after a successful write we
# wait this many seconds for room before we give up. This may be an event loop's thread, so one
# ``push`` lasts no longer than the second of these.
_WAIT_FOR_A_BUSY_READER, _LONGEST_PUSH = 0.001, 0.02

_unfinished: "dict[tuple[int, int, int], DescriptorWriter]" = {}
"""The writer that found its pipe full, and has more to write, keyed by thread, device and inode.

All threads share this without a lock. Each looks up and adds only keys that have its own thread id,
and ``close`` goes through a copy, since another thread may add a key meanwhile."""


class DescriptorWriter:
    """Writes one sink's output to a pipe, socket or terminal, without waiting for its reader.

    We cannot use ``O_NONBLOCK`` for this. That flag is shared by every process that has the
    descriptor, so the user's shell and this program's own ``print`` would start to fail. Instead we
    ask whether there is room, and then write no more than is sure to fit.

    Only the thread that runs the callbacks uses it.
    """

    def __init__(self, descriptor: int, status: os.stat_result, owner: Any) -> None:
        """``owner`` is the Python file, if any, whose buffered text has to go out before ours."""
        self.unwritten = b""
        self._descriptor = descriptor
        self._file = status.st_dev, status.st_ino
        self._owner = owner
        self._position = 0
        self._terminal = _reopen_terminal(descriptor)

    def push(self) -> bool:
        """Write what there is room for, and return True if nothing is left."""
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
        """Like ``push``, but without first finishing the write of another run."""
        wait, until = 0.0, native.time.monotonic() + _LONGEST_PUSH
        with suppress(BlockingIOError):  # The descriptor may be a non-blocking one after all.
            while self._position < len(self.unwritten) and is_writable(self._descriptor, wait):
                if self._owner is not None and not wait:
                    self._owner.flush()
                self._write_a_piece()
                if native.time.monotonic() > until:
                    break
                wait = _WAIT_FOR_A_BUSY_READER
        if self._position < len(self.unwritten):
            _unfinished[native.thread.get_ident(), *self._file] = self
            return False
        self.close()
        return True

    def _write_a_piece(self) -> None:
        """Write as much as is sure to fit, and stop at the end of a line if there is one.

        A pipe takes such a piece atomically, so another process's output cannot land inside a line.
        """
        start, limit = self._position, self._position + _SURE_TO_FIT
        is_last = limit >= len(self.unwritten)
        end = limit if is_last else self.unwritten.rfind(b"\n", start, limit) + 1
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
    """Return a ``DescriptorWriter`` if the destination is a pipe, a socket or a terminal.

    Return None for anything else, since a regular file never waits for a reader. Return None also
    for an object that is more than a plain file, such as a ``GzipFile``, whose own ``write`` has to
    be called.
    """
    # Windows cannot tell us whether a pipe has room.
    if sys.platform == "win32":
        return None
    if isinstance(destination, int):
        descriptor, owner = destination, None
    else:
        binary = destination.buffer if type(destination) is io.TextIOWrapper else destination
        if not isinstance(binary.raw if type(binary) is io.BufferedWriter else binary, io.FileIO):
            return None
        descriptor, owner = destination.fileno(), destination
    status = os.fstat(descriptor)
    is_pipe = stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)
    return DescriptorWriter(descriptor, status, owner) if is_pipe or os.isatty(descriptor) else None


def _reopen_terminal(descriptor: int) -> native.OwnedFile | None:
    """If the descriptor is a terminal, open that terminal again as a non-blocking file.

    A terminal reports room even if it has room for only one byte, so a write could still block. But
    a terminal has a name, so we can open it anew, and set ``O_NONBLOCK`` without affecting anyone
    else. Return None if it is no terminal, or cannot be opened.
    """
    if sys.platform != "win32":
        with suppress_system_errors():
            # Opening the name of a pseudo-terminal's master would create a new pseudo-terminal.
            if "ptmx" not in (name := os.ttyname(descriptor)):
                flags = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK
                return native.owned(os.open(name, flags), "w")
    return None
