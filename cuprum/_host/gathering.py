"""Draws many small pieces from an iterable, and writes them as one.

To encode and write each of a million lines by itself costs more than it does to make them. So the
thread that draws only adds short pieces to a buffer, and writes that out after each batch. But the
iterable may block with a few pieces in the buffer. Another thread therefore calls ``interrupt``
every few milliseconds, which writes them out.

The two threads race for the buffer. The drawer adds a piece first, and then reads ``_longest``. The
other thread lowers ``_longest`` first, and then reads the buffer. So either that thread finds the
piece, or the drawer sees the interruption and writes the piece itself. Were either to swap its two
steps, a piece could stay in the buffer for as long as the iterable blocks.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from io import BytesIO, StringIO
from itertools import chain, islice
from operator import length_hint
from typing import Any

from cuprum._host import native

_BATCH_SIZE = 512 << 10
"""About the most bytes in a batch. The longer the pieces may be, the fewer it has."""
_SHORT = 64
"""A piece of this size never ends a batch."""
_END: Any = object()

Write = Callable[[bytes], object]


class Gatherer:
    """An iterable of pieces, and the function that turns a piece into bytes."""

    def __init__(self, pieces: Iterable[object], encode: Callable[[Any], bytes]) -> None:
        # Once its iterator has ended, a ``chain`` never asks it again. That matters if the iterable
        # reads from a terminal, which would wait for more typing after its first end of file.
        self.pieces: Iterator[Any] = chain(pieces)
        self.encode = encode
        self.is_interrupted = False
        self._buffer: Any = StringIO()
        """A ``StringIO`` or a ``BytesIO``. One call of its ``write`` checks a piece's type, gives
        its size and copies it. The iterable may change a ``bytearray`` after giving it to us."""
        self._written = 0
        """How much of the buffer has been written out already."""
        self._expected = self._longest = _SHORT
        """How long the next batch's pieces may be, and how long those of the present one may."""
        self._writing = native.thread.allocate_lock()

    def __iter__(self) -> Iterator[bytes]:
        """The pieces as bytes, one at a time, for a reader that has no second thread."""
        return map(self.encode, self.pieces)

    def close(self) -> None:
        """Let go of the iterable, which unwinds it if it is a generator."""
        self.pieces = iter(())

    def draw(self, write: Write) -> bool:
        """Draw one batch and write it. Return False if the iterable had nothing left.

        The caller has to clear ``is_interrupted`` first, and see to it that ``interrupt`` is called
        soon after that. If it has been called already, this draws nothing.
        """
        self._longest = longest = self._expected
        if self.is_interrupted:
            return True
        gather, piece = self._buffer.write, _END
        try:
            for piece in islice(self.pieces, _BATCH_SIZE // longest + 1):
                try:
                    if gather(piece) > self._longest:
                        break
                except (TypeError, ValueError, BufferError):
                    # The piece is of another kind. The rest of this batch is gathered as bytes.
                    if isinstance(self._buffer, StringIO):
                        gather = self._replace_buffer(BytesIO(), write)
                    if gather(self.encode(piece)) > self._longest:
                        break
        finally:
            self._replace_buffer(StringIO() if isinstance(piece, str) else BytesIO(), write)
        self._expected = max(2 * length_hint(piece), longest // 2, _SHORT)
        return piece is not _END

    def interrupt(self, write: Write) -> None:
        """Write what has gathered, and have the present batch end with its next piece.

        This does not wait for the drawer. If that holds the lock, it is writing the pieces itself.
        Pieces that cannot be encoded stay in the buffer, so that it is the drawer that raises.
        """
        # ``draw`` sets ``_longest`` and then reads the flag, so it cannot miss both of these.
        self.is_interrupted, self._longest = True, -1
        if self._writing.acquire(False):
            try:
                with suppress(UnicodeError):
                    self._write_gathered(write)
            finally:
                self._writing.release()

    def _replace_buffer(self, new: StringIO | BytesIO, write: Write) -> Callable[[Any], int]:
        """Write what has gathered, and return the function that adds a piece to ``new``."""
        with self._writing:
            self._write_gathered(write)
            self._buffer, self._written = new, 0
        return new.write

    def _write_gathered(self, write: Write) -> None:
        # The drawer may be adding more meanwhile, so we count only what was in our copy.
        if gathered := self._buffer.getvalue()[self._written :]:
            data = self.encode(gathered)
            self._written += len(gathered)
            write(data)
