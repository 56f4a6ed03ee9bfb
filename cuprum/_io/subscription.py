"""One subscriber's read position in a pipe's buffer, and the text that lies ahead of it.

The position counts bytes, and is all that one read leaves for the next. A read of text decodes
ahead without moving it, and in the end converts what it took back into bytes. So lines, ``expect``
and reads of bytes can follow each other in any order, and one that times out has taken nothing.
"""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from cuprum._engine.shared import Buffer, Cursor
from cuprum._host.threads import Callback
from cuprum._options.settings import Settings

FIRST_STEP, LONGEST_STEP = 256, 32 << 10
"""A read looks at little at first, in case it wants little, and then at twice as much each time."""


class Place(NamedTuple):
    """A point in a stream."""

    byte: int
    decoder_flags: int | None = None
    """What an encoding such as UTF-16 has learnt before here. None until text has been read."""


class Subscription:
    """For the caller's side, one reader at a time."""

    def __init__(self, buffer: Buffer, settings: Settings, notify: Callback) -> None:
        """``notify`` tells the supervisor that it may be able to read more."""
        self.buffer = buffer
        self.cursor = Cursor(0)
        self.settings = settings
        self.longest_read = sys.maxsize if settings.max_output is None else settings.max_output
        self.place = Place(0)
        """A new object after each move, so whoever has looked ahead can tell that it is stale."""
        self._notify = notify

    def open(self) -> None:
        self.buffer.cursors.append(self.cursor)

    def close(self) -> None:
        if self.cursor in self.buffer.cursors:
            self.buffer.cursors.remove(self.cursor)
        self.cursor.readers.clear()
        self.report_progress()

    def copy_at(self, place: Place) -> "Subscription":
        """A second one, to look ahead with. It is not yet open."""
        other = Subscription(self.buffer, self.settings, self._notify)
        other.move_to(place)
        return other

    @property
    def missed(self) -> int:
        """How many bytes were dropped before they were read."""
        return max(self.buffer.start - self.place.byte, 0)

    def move_to(self, place: Place) -> None:
        self.place = place
        self.cursor.needed = place.byte
        self.note_seen(place.byte)

    def skip_to(self, byte: int) -> None:
        self.move_to(Place(byte, self.place.decoder_flags))

    def note_seen(self, byte: int) -> None:
        """A read has looked this far and may want more, so the child is not held for these."""
        self.cursor.seen = max(self.cursor.seen, byte)
        self.report_progress()

    def report_progress(self) -> None:
        """Waking the supervisor costs more than a read, so a reader first gets half way along."""
        buffer, cursor = self.buffer, self.cursor
        if buffer.held and (
            not cursor.readers or buffer.end - cursor.seen <= cursor.read_ahead // 2
        ):
            self._notify()


def next_chunk(
    sources: Sequence[Subscription], size: int = sys.maxsize
) -> tuple[int, bytes] | None:
    """Take the oldest bytes that wait in any of them. The number says in which."""
    chunks = [source.buffer.read(source.place.byte, size) for source in sources]
    heads = [(chunk.order, number, chunk) for number, chunk in enumerate(chunks) if chunk]
    if not heads:
        return None
    _, number, chunk = min(heads)
    sources[number].skip_to(chunk.start + len(chunk.data))
    return number, chunk.data


def take_bytes(sources: Sequence[Subscription], size: int) -> bytes:
    """Take up to so many of the bytes that wait in them, in the order that they came."""
    if len(sources) == 1:
        (source,) = sources
        data = source.buffer.between(source.place.byte, source.place.byte + size)
        source.skip_to(source.place.byte + len(data))
        return data
    parts = []
    while size and (chunk := next_chunk(sources, size)):
        parts.append(chunk[1])
        size -= len(chunk[1])
    return b"".join(parts)


class _Piece(NamedTuple):
    """Some decoded text, with where it ends and all that is needed to decode on from there."""

    text: str
    end_character: int
    end_byte: int
    decoder_state: tuple[bytes, int]
    order: int = 0
    is_last: bool = False


_end_character = attrgetter("end_character")


class TextAhead:
    """The text after a subscription's position, as far as it has been decoded.

    Its indexes count characters from that position, so it is of no use once that has moved.
    """

    def __init__(self, source: Subscription) -> None:
        self.source = source
        self._origin = byte, flags = source.place
        self._decoder = source.settings.decoder()
        state = self._decoder.getstate() if flags is None else (b"", flags)
        self._pieces = [_Piece("", 0, byte, state)]

    @property
    def is_current(self) -> bool:
        return self.source.place is self._origin

    @property
    def length(self) -> int:
        return self._pieces[-1].end_character

    @property
    def end_byte(self) -> int:
        return self._pieces[-1].end_byte

    @property
    def is_complete(self) -> bool:
        """Whether it reaches to the end of the stream."""
        return self._pieces[-1].is_last

    def next_order(self) -> int | None:
        """When the bytes that ``extend`` would decode arrived. None if it has nothing to do."""
        buffer, last = self.source.buffer, self._pieces[-1]
        is_closed = buffer.closed  # We read this first, since the last bytes come before it is set.
        if (chunk := buffer.read(last.end_byte, 1)) is not None:
            return chunk.order
        return (
            last.order if is_closed and not last.is_last and last.end_byte >= buffer.end else None
        )

    def extend(self, size: int) -> str:
        """Decode up to so many more bytes. The text may be empty, as after half a character."""
        if (order := self.next_order()) is None:
            return ""
        last = self._pieces[-1]
        if (chunk := self.source.buffer.read(last.end_byte, size)) is None and self.source.missed:
            return ""
        data = b"" if chunk is None else chunk.data
        # Any cut will do. One after a newline lets a batch of lines be consumed with no search.
        data = data[: data.rfind(b"\n") + 1 or None]
        self._decoder.setstate(last.decoder_state)
        text = self._decoder.decode(data, final=not data)
        ends = last.end_character + len(text), last.end_byte + len(data)
        self._pieces.append(_Piece(text, *ends, self._decoder.getstate(), order, not data))
        self.source.note_seen(ends[1])
        return text

    def between(self, start: int, end: int) -> str:
        pieces = self._pieces[self._piece_ending(start + 1) : self._piece_ending(end) + 1]
        offset = pieces[0].end_character - len(pieces[0].text) if pieces else 0
        return "".join([piece.text for piece in pieces])[start - offset : end - offset]

    def order_before(self, end: int) -> int:
        """When the character before that index arrived."""
        return self._pieces[self._piece_ending(end)].order

    def place_at(self, index: int) -> Place:
        if index == 0:
            return self._origin
        number = self._piece_ending(index)
        before, piece = self._pieces[number - 1 : number + 1]
        if piece.is_last or (index == piece.end_character and not piece.decoder_state[0]):
            return Place(piece.end_byte, piece.decoder_state[1])
        return self._search(before, piece, index - before.end_character)

    def _piece_ending(self, end: int) -> int:
        return bisect_left(self._pieces, end, key=_end_character)

    def _search(self, before: _Piece, piece: _Piece, characters: int) -> Place:
        """Find the fewest bytes of a piece that decode to so many characters."""
        data = self.source.buffer.between(before.end_byte, piece.end_byte)
        decoder = self.source.settings.decoder()

        def decoded(size: int) -> int:
            decoder.setstate(before.decoder_state)
            return len(decoder.decode(data[:size]))

        size = bisect_left(range(len(data)), characters, key=decoded)
        if overshot := decoded(size) > characters:
            # A bad sequence is only found out by the byte after it, which is not consumed.
            decoded(size := size - 1)
        pending, flags = decoder.getstate()
        return Place(before.end_byte + size - (0 if overshot else len(pending)), flags)
