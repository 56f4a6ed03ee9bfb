"""Draws many small pieces from an iterable, and writes them as one.

To encode and write each of a million lines by itself costs more than it does to make them. So the
thread that draws only appends short pieces to a list, and joins them afterwards. But the iterable
may block with a few pieces in that list. Another thread therefore calls ``interrupt`` every few
milliseconds, which writes them out.

The two threads race for the list. The drawer appends a piece first, and then reads ``_longest``.
The other thread lowers ``_longest`` first, and then empties the list. So either that thread finds
the piece, or the drawer sees the interruption and writes the piece itself. Were either to swap its
two steps, a piece could stay in the list for as long as the iterable blocks.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from cuprum._host import native

# A batch has at most so many pieces, and ends with the first that is longer than this.
_BATCH, _SHORT = 2048, 256
_END: Any = object()

Write = Callable[[bytes], object]


class Gatherer:
    """An iterable of pieces, and the function that turns a piece into bytes."""

    def __init__(self, pieces: Iterable[object], encode: Callable[[Any], bytes]) -> None:
        # Once its iterator has ended, a ``chain`` never asks it again. That matters if the iterable
        # reads from a terminal, which would wait for more typing after its first end of file.
        self.pieces: Iterator[Any] = chain(pieces)
        self.encode = encode
        self._gathered: list[Any] = []
        self._kind: Any = None
        """The type of the pieces that are being gathered. Only ``str`` and ``bytes`` can be, since
        the iterable may change a ``bytearray`` once it has been drawn."""
        self._longest = -1
        self._writing = native.thread.allocate_lock()

    def __iter__(self) -> Iterator[bytes]:
        """The pieces as bytes, one at a time, for a reader that has no second thread."""
        return map(self.encode, self.pieces)

    def close(self) -> None:
        """Let go of the iterable, which unwinds it if it is a generator."""
        self.pieces = iter(())

    @property
    def is_interrupted(self) -> bool:
        return self._longest < 0

    def resume(self) -> None:
        """Let pieces gather. The caller has to see to it that ``interrupt`` is called soon."""
        self._longest = _SHORT

    def draw(self, write: Write) -> bool:
        """Draw one batch and write it. Return False if the iterable had nothing left."""
        # This loop runs for each piece. A local ``len``, and ``__class__`` for ``type``, save it a
        # tenth of its time.
        gathered, kind, piece, size_of = self._gathered, self._kind, _END, len
        try:
            for piece in islice(self.pieces, _BATCH):
                if piece.__class__ is not kind:
                    break
                gathered.append(piece)
                if size_of(piece) > self._longest:
                    break
        finally:
            with self._writing:
                self._write_gathered(write)
        if piece is not _END and piece.__class__ is not kind:
            self._kind = type(piece) if type(piece) in (str, bytes) else None
            write(self.encode(piece))
        return piece is not _END

    def interrupt(self, write: Write) -> None:
        """Write what has gathered, and have the present batch end with its next piece.

        This does not wait for the drawer. If that holds the lock, it is writing the pieces itself.
        Pieces that cannot be encoded stay in the list, so that it is the drawer that raises.
        """
        self._longest = -1
        if self._gathered and self._writing.acquire(False):
            try:
                with suppress(UnicodeError):
                    self._write_gathered(write)
            finally:
                self._writing.release()

    def _write_gathered(self, write: Write) -> None:
        # The drawer may be appending, so we take a copy, and remove only what was in it.
        if taken := self._gathered.copy():
            data = self.encode(taken[0][:0].join(taken))
            del self._gathered[: len(taken)]
            write(data)
