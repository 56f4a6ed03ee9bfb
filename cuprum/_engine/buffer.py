"""The output of one pipe, between the supervisor that reads it and those who want it.

There is no lock. Only the supervisor changes a buffer, and only its subscriber changes a cursor.
Each change is one assignment or one list operation, so the other side sees all of it or none.
"""

import sys
from bisect import bisect_right
from io import BytesIO
from operator import attrgetter
from typing import NamedTuple

from cuprum._core.backpressure import BACKLOG, READ_AHEAD
from cuprum._engine.system import Data
from cuprum._host.callbacks import Callback

_SMALL = 4096
_SPARE_MEMORY = 16 << 20
_start_of = attrgetter("start")


class Chunk(NamedTuple):
    """Some bytes of a stream."""

    start: int
    """Their position in it."""
    order: int
    """Counts the reads of all the run's pipes, so that their output can be merged as it came."""
    data: bytes


class Cursor:
    """A subscriber's place in a buffer."""

    def __init__(self, position: int) -> None:
        self.needed = position
        """Nothing before this has to be kept."""
        self.seen = position
        """What lies after this is waiting."""
        self.readers: set[object] = set()
        """Who is reading now. While anyone is, we block the child sooner than drop its output."""
        self.read_ahead = READ_AHEAD
        """How much may wait before that."""
        self.backlog = BACKLOG
        """How many bytes may wait while nobody is reading."""


class Buffer:
    """What has been read of a pipe, from the earliest position that a subscriber needs."""

    def __init__(self) -> None:
        self.cursors: list[Cursor] = []
        self.end = 0
        self.closed = False
        self.held = False
        """The pipe is not being read, so the supervisor wants to hear when a cursor moves."""
        self.notify_sole_reader: Callback | None = None
        """If this is set, new output wakes that reader alone, and not all who wait for the run."""
        self._chunks: list[Chunk] = []

    @property
    def start(self) -> int:
        end, chunks = self.end, self._chunks
        return chunks[0].start if chunks else end

    def read(self, position: int, size: int = sys.maxsize) -> Chunk | None:
        """Up to ``size`` bytes from there. None if they have not come yet, or were dropped."""
        chunks = self._chunks
        index = bisect_right(chunks, position, key=_start_of)
        if not index:
            return None
        start, order, data = chunks[index - 1]
        data = data[position - start : position - start + size]
        return Chunk(position, order, data) if data else None

    def between(self, start: int, end: int) -> bytes:
        """Fewer if some have not come yet, or were dropped."""
        parts = []
        while start < end and (chunk := self.read(start, end - start)):
            parts.append(chunk.data)
            start += len(chunk.data)
        return b"".join(parts)

    # The supervisor's side

    def append(self, order: int, data: Data) -> None:
        chunks = self._chunks
        if chunks and chunks[-1].order == order - 1 and len(chunks[-1].data) < _SMALL:
            # Millions of tiny chunks would cost far more memory than their bytes do.
            chunks[-1] = Chunk(chunks[-1].start, order, chunks[-1].data + data)
        else:
            chunks.append(Chunk(self.end, order, bytes(data)))
        self.end += len(data)

    def drop_before(self, position: int) -> None:
        if (index := bisect_right(self._chunks, position, key=_start_of)) > 1:
            # A subscriber's thread may be indexing the old list in ``read``, so we make a new one.
            self._chunks = self._chunks[index - 1 :]


class Capture:
    """What is kept of a pipe for the result: the first ``head`` bytes (all of them, for None) and
    the last ``tail``. The supervisor fills it as it reads."""

    def __init__(self, head: int | None, tail: int = 0) -> None:
        self.dropped = 0
        self._head = BytesIO()
        self._head_space_left = head
        self._tail = bytearray()
        self._tail_size = tail
        self._checked_size = _SPARE_MEMORY // 4

    def add(self, data: Data) -> None:
        kept = data[: self._head_space_left]
        if (size := self._head.tell() + len(kept)) > self._checked_size:
            # A BytesIO that fails to grow loses all that it holds, so ask for the memory first.
            # Untouched zeroes cost only address space.
            bytes(size // 2 + _SPARE_MEMORY)
            self._checked_size = size + size // 8
        self._head.write(kept)
        if self._head_space_left is not None:
            self._head_space_left -= len(kept)
            overflow = len(data) - len(kept)
            self.dropped += max(len(self._tail) + overflow - self._tail_size, 0)
            self._tail += data[len(data) - min(overflow, self._tail_size) :]
            del self._tail[: max(len(self._tail) - self._tail_size, 0)]

    def ends(self) -> tuple[bytes, bytes]:
        """The head and the tail. The head is BytesIO's own buffer, not a copy."""
        return self._head.getvalue(), bytes(self._tail)
