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

_BATCH_SIZE = 512 << 10
"""About the most bytes in a batch. The longer the pieces may be, the fewer it has."""
_SHORT = 256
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
        self._gathered: list[Any] = []
        self.is_interrupted = False
        self._kind: Any = str
        """Whether the next batch gathers ``str`` or ``bytes``. A batch of bytes takes any piece,
        and encodes it at once, since the iterable may change a ``bytearray`` that it gave us."""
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
        # This loop runs for each piece. A local ``len``, and ``__class__`` for ``type``, save it a
        # tenth of its time.
        gathered, kind, piece, size_of = self._gathered, self._kind, _END, len
        try:
            for piece in islice(self.pieces, _BATCH_SIZE // longest + 1):
                if piece.__class__ is not kind:
                    if kind is str:
                        break
                    self._kind, piece = str if type(piece) is str else bytes, self.encode(piece)
                gathered.append(piece)
                if size_of(piece) > self._longest:
                    break
        finally:
            with self._writing:
                self._write_gathered(write)
        if piece is _END:
            return False
        if piece.__class__ is not kind:
            self._kind, piece = bytes, self.encode(piece)
            write(piece)
        self._expected = max(2 * len(piece), longest // 2, _SHORT)
        return True

    def interrupt(self, write: Write) -> None:
        """Write what has gathered, and have the present batch end with its next piece.

        This does not wait for the drawer. If that holds the lock, it is writing the pieces itself.
        Pieces that cannot be encoded stay in the list, so that it is the drawer that raises.
        """
        # ``draw`` sets ``_longest`` and then reads the flag, so it cannot miss both of these.
        self.is_interrupted, self._longest = True, -1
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
