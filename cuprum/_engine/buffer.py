"""The queues that carry bytes between the supervisor and the caller's side."""

import threading
import weakref
from collections import deque
from typing import NamedTuple

from cuprum._core.backpressure import READ_AHEAD
from cuprum._engine.system import Callback, Data

_SMALL = 4096
_MANY = 1024


class Chunk(NamedTuple):
    order: int
    source: int
    """The index of the pipe that it came from."""
    data: bytes
    """Empty at the end of that pipe."""


class ChunkQueue:
    """Output on its way to the caller's side. ``review`` is called when the flow may change."""

    def __init__(self, review: Callback) -> None:
        self.size = 0
        self.dropped = 0
        self.taps: list[ChunkQueue] = []
        self._review = review
        self._chunks: deque[Chunk] = deque()
        self._lock = threading.Lock()
        self._readers: set[weakref.ref[object]] = set()

    def __bool__(self) -> bool:
        return bool(self._chunks)

    @property
    def has_reader(self) -> bool:
        return bool(self._readers)

    def put(self, chunk: Chunk) -> None:
        with self._lock:
            for tap in self.taps:
                tap.put(chunk)
            self.size += len(chunk.data)
            if len(self._chunks) > _MANY and chunk.data:
                # Thousands of tiny chunks would cost far more memory than ``size`` says.
                last = self._chunks[-1]
                if last.source == chunk.source and len(last.data) < _SMALL:
                    self._chunks[-1] = last._replace(data=last.data + chunk.data)
                    return
            self._chunks.append(chunk)

    def peek(self) -> Chunk | None:
        with self._lock:
            return self._chunks[0] if self._chunks else None

    def take(self) -> Chunk | None:
        with self._lock:
            if not self._chunks:
                return None
            chunk = self._chunks.popleft()
            before = self.size
            self.size -= len(chunk.data)
            made_room = before > READ_AHEAD >= self.size
        if made_room:
            self._review()
        return chunk

    def take_all(self) -> list[Chunk]:
        with self._lock:
            chunks, self._chunks = self._chunks, deque()
            made_room = self.size > READ_AHEAD
            self.size = 0
        if made_room:
            self._review()
        return list(chunks)

    def drop_down_to(self, size: int) -> None:
        with self._lock:
            while self.size > size and not self._readers:
                length = len(self._chunks.popleft().data)
                self.size -= length
                self.dropped += length

    def add_reader(self, reader: object) -> None:
        """Nothing is dropped for as long as ``reader`` exists."""
        with self._lock:
            self._readers.add(weakref.ref(reader, self._remove_reader))
        self._review_if_full()

    def _remove_reader(self, reference: weakref.ref[object]) -> None:
        self._readers.discard(reference)  # No lock: the collector may call this from anywhere.
        self._review_if_full()

    def _review_if_full(self) -> None:
        if self.size > READ_AHEAD:
            self._review()

    def tap(self) -> "ChunkQueue":
        """A second queue, with all that waits here and all that will come."""
        tap = ChunkQueue(self._review)
        with self._lock:
            tap._chunks, tap.size = self._chunks.copy(), self.size
            self.taps = [*self.taps, tap]
        return tap

    def untap(self, tap: "ChunkQueue") -> None:
        with self._lock:
            self.taps = [other for other in self.taps if other is not tap]
        tap.take_all()


class Feed:
    """Input on its way to the first stage. ``resume`` is called when a parked writer has work."""

    def __init__(self, resume: Callback) -> None:
        self.queued = 0
        self.written = 0
        self.ended = False
        """The caller's side has no more to give."""
        self.closed = False
        """The pipe is gone."""
        self._resume = resume
        self._parked = False
        self._pieces: deque[Data] = deque()

    @property
    def waiting(self) -> int:
        return self.queued - self.written

    @property
    def has_room(self) -> bool:
        return self.waiting < READ_AHEAD

    def put(self, data: Data) -> None:
        if data:
            self.queued += len(data)
            self._pieces.append(data)
            self._unpark()

    def end(self) -> None:
        self.ended = True
        self._unpark()

    def _unpark(self) -> None:
        if self._parked:
            self._parked = False
            self._resume()

    # The supervisor's side

    def next_piece(self) -> Data | None:
        pieces = self._pieces
        if len(pieces) > 1 and len(pieces[0]) < _SMALL:
            small: list[Data] = []
            while pieces and len(pieces[0]) < _SMALL and len(small) < _MANY:
                small.append(pieces.popleft())
            pieces.appendleft(b"".join(small))
        return pieces[0] if pieces else None

    def consume(self, count: int) -> None:
        rest = memoryview(self._pieces.popleft())[count:]
        if rest:
            self._pieces.appendleft(rest)
        self.written += count

    def park(self) -> bool:
        """False if more came meanwhile."""
        self._parked = True
        return not self._pieces and not self.ended

    def close(self) -> None:
        self.closed = True
        self._pieces.clear()
