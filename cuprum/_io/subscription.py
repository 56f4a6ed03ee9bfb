"""One reader's position in the output of a pipe, and the text that lies ahead of that position.

The supervisor appends what it reads from a pipe to a ``Buffer``. Whoever wants that output opens a
``Subscription``, which is a read position in the buffer. To *consume* output is to move the
position past it. Each chunk in a buffer has an *order*, a number that counts the supervisor's reads
of all the run's pipes, so that stdout and stderr can be merged in the order in which they came.

The position counts bytes, and is all that one read leaves for the next. A read of text decodes
ahead without moving it, and in the end converts what it took back into bytes. So lines, ``expect``
and reads of bytes can follow each other in any order, and a read that times out has taken nothing.

A reader and the supervisor share no lock. Only the supervisor changes the buffer's contents, and
only the caller's side changes the subscription's ``Cursor``, from which the supervisor learns what
it has to keep and whether to pause the child. The two places where the order of the steps matters
are ``Subscription.report_progress`` and ``TextAhead.next_order``.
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
"""How many bytes a read examines at a time. It starts with few, in case it needs only a few, and
doubles the number at each step."""


class Place(NamedTuple):
    """A position in a stream, with what is needed to decode text from there."""

    byte: int
    decoder_flags: int | None = None
    """What the decoder has learnt from earlier bytes, such as the byte order of UTF-16. It is None
    until text has been read."""


class Subscription:
    """A read position in one pipe's buffer. Only one thread or task may read it at a time."""

    def __init__(self, buffer: Buffer, settings: Settings, notify: Callback) -> None:
        """``notify`` wakes the supervisor, so that it can go back to a pipe that it has paused."""
        self.buffer = buffer
        self.cursor = Cursor(0)
        """The part of our state that the supervisor looks at."""
        self.settings = settings
        self.longest_read = sys.maxsize if settings.max_output is None else settings.max_output
        """The most that a single read, or a single line, may hold."""
        self.place = Place(0)
        """The read position. Each move replaces the object, so code that has looked ahead can test
        with ``is`` whether the position has moved since."""
        self._notify = notify

    def open(self) -> None:
        """Have the supervisor keep output for this subscription until it is closed."""
        # The supervisor may be going through this list now. That is safe, since it takes a copy.
        self.buffer.cursors.append(self.cursor)

    def close(self) -> None:
        """Stop keeping output for this subscription, and stop making the child wait for it."""
        if self.cursor in self.buffer.cursors:
            self.buffer.cursors.remove(self.cursor)
        self.cursor.readers.clear()
        self.report_progress()

    def copy_at(self, place: Place) -> "Subscription":
        """Return an independent subscription to the same buffer. It has not been opened."""
        other = Subscription(self.buffer, self.settings, self._notify)
        other.move_to(place)
        return other

    @property
    def missed(self) -> int:
        """How many bytes were dropped before they were read."""
        return max(self.buffer.start - self.place.byte, 0)

    def move_to(self, place: Place) -> None:
        """Consume everything before ``place``, which lets the supervisor discard it."""
        self.place = place
        self.cursor.needed = place.byte
        self.note_seen(place.byte)

    def skip_to(self, byte: int) -> None:
        """Consume everything before that byte, without decoding it."""
        self.move_to(Place(byte, self.place.decoder_flags))

    def note_seen(self, byte: int) -> None:
        """Record that a read has examined the output up to this byte, and may need more.

        The supervisor pauses the child when too much output is waiting, and counts only what lies
        after this byte. Otherwise a read of a very long line would wait for the child while the
        child waited for the read.
        """
        self.cursor.seen = max(self.cursor.seen, byte)
        self.report_progress()

    def report_progress(self) -> None:
        """Wake the supervisor if it has paused this pipe, and we no longer need it paused.

        Waking the supervisor costs more than a read does. So an active reader first works through
        half of the output that is allowed to wait for it.
        """
        # This races with the supervisor, which may be about to pause the pipe
        # (``Outputs._review``). Our callers change the cursor first, and we read ``is_paused``
        # afterwards. The supervisor sets ``is_paused`` first, and then reads the cursors again. So
        # either we see ``is_paused`` and wake it, or it sees our progress. In the other order both
        # could miss, and the pipe would stay paused for a reader that has caught up.
        buffer, cursor = self.buffer, self.cursor
        has_caught_up = buffer.end - cursor.seen <= cursor.read_ahead // 2
        if buffer.is_paused and (not cursor.readers or has_caught_up):
            self._notify()


def next_chunk(
    sources: Sequence[Subscription], size: int = sys.maxsize
) -> tuple[int, bytes] | None:
    """Consume the oldest unread chunk of any of the sources, or up to ``size`` bytes of it.

    Return the index of its source and its bytes, or None if there is nothing to read.
    """
    chunks = [source.buffer.read(source.place.byte, size) for source in sources]
    heads = [(chunk.order, number, chunk) for number, chunk in enumerate(chunks) if chunk]
    if not heads:
        return None
    _, number, chunk = min(heads)
    sources[number].skip_to(chunk.start + len(chunk.data))
    return number, chunk.data


def unread(sources: Sequence[Subscription]) -> int:
    """How many bytes have come to the sources and have not been consumed."""
    return sum([source.buffer.end - source.place.byte for source in sources])


def take_bytes(sources: Sequence[Subscription], size: int) -> bytes:
    """Consume up to ``size`` unread bytes of the sources, in the order in which they arrived."""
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
    """The text that one step of decoding gave, with all that is needed to decode on from there."""

    text: str
    end_character: int
    end_byte: int
    decoder_state: tuple[bytes, int]
    order: int = 0
    is_last: bool = False


_end_character = attrgetter("end_character")


class TextAhead:
    """The text after a subscription's position, as far as it has been decoded.

    Decoding consumes nothing. To consume the text up to an index, a reader passes ``place_at`` of
    that index to ``Subscription.move_to``. Indexes count characters from the position at which this
    object was made, so the object is of no use once the subscription has moved.
    """

    def __init__(self, source: Subscription) -> None:
        self.source = source
        self._origin = byte, flags = source.place
        self._decoder = source.settings.decoder()
        state = self._decoder.getstate() if flags is None else (b"", flags)
        # The first piece is empty, so that each real piece has one before it to say where it
        # starts.
        self._pieces = [_Piece("", 0, byte, state)]

    @property
    def is_current(self) -> bool:
        """Whether the subscription is still at the position where this text starts."""
        return self.source.place is self._origin

    @property
    def length(self) -> int:
        return self._pieces[-1].end_character

    @property
    def end_byte(self) -> int:
        return self._pieces[-1].end_byte

    @property
    def is_complete(self) -> bool:
        """Whether the stream has ended, and all of it has been decoded."""
        return self._pieces[-1].is_last

    def next_order(self) -> int | None:
        """The order of the chunk that ``extend`` would decode next, or None if it has no work.

        At the end of the stream it has one more job, which is to flush the decoder.
        """
        buffer, last = self.source.buffer, self._pieces[-1]
        # This races with the supervisor, which appends the last bytes and then sets ``closed``. So
        # we read ``closed`` first: if it is set, the buffer is already complete. In the other
        # order, we could find no bytes, then see ``closed``, and miss what had come in between.
        is_closed = buffer.closed
        if (chunk := buffer.read(last.end_byte, 1)) is not None:
            return chunk.order
        needs_flushing = is_closed and not last.is_last and last.end_byte >= buffer.end
        return last.order if needs_flushing else None

    def extend(self, size: int) -> str:
        """Decode up to ``size`` more bytes, and return the new text.

        The text may be empty even though bytes were decoded, if they are only part of a character.
        """
        if (order := self.next_order()) is None:
            return ""
        last = self._pieces[-1]
        if (chunk := self.source.buffer.read(last.end_byte, size)) is None and self.source.missed:
            return ""
        data = b"" if chunk is None else chunk.data
        # We may end a piece anywhere, and prefer to end it after a newline. A batch of lines then
        # ends where a piece does, and ``place_at`` can convert its end to bytes without a search.
        data = data[: data.rfind(b"\n") + 1 or None]
        self._decoder.setstate(last.decoder_state)
        text = self._decoder.decode(data, final=not data)
        ends = last.end_character + len(text), last.end_byte + len(data)
        self._pieces.append(_Piece(text, *ends, self._decoder.getstate(), order, not data))
        self.source.note_seen(ends[1])
        return text

    def between(self, start: int, end: int) -> str:
        """The decoded text between two character indexes."""
        pieces = self._pieces[self._piece_ending(start + 1) : self._piece_ending(end) + 1]
        offset = pieces[0].end_character - len(pieces[0].text) if pieces else 0
        return "".join([piece.text for piece in pieces])[start - offset : end - offset]

    def order_before(self, end: int) -> int:
        """The order of the chunk that brought the character just before the index ``end``."""
        return self._pieces[self._piece_ending(end)].order

    def place_at(self, index: int) -> Place:
        """Convert a character index to a position in the stream of bytes."""
        if index == 0:
            return self._origin
        number = self._piece_ending(index)
        before, piece = self._pieces[number - 1 : number + 1]
        # A piece's own end will do, unless the decoder was then holding the start of a character.
        if piece.is_last or (index == piece.end_character and not piece.decoder_state[0]):
            return Place(piece.end_byte, piece.decoder_state[1])
        return self._search(before, piece, index - before.end_character)

    def _piece_ending(self, end: int) -> int:
        """The index of the first piece that reaches as far as the character index ``end``."""
        return bisect_left(self._pieces, end, key=_end_character)

    def _search(self, before: _Piece, piece: _Piece, characters: int) -> Place:
        """Find the position that lies so many ``characters`` into a piece.

        A decoder does not say which bytes gave which character. So we do a binary search for the
        fewest bytes that decode to that many characters.
        """
        data = self.source.buffer.between(before.end_byte, piece.end_byte)
        decoder = self.source.settings.decoder()

        def decoded(size: int) -> int:
            decoder.setstate(before.decoder_state)
            return len(decoder.decode(data[:size]))

        size = bisect_left(range(len(data)), characters, key=decoded)
        if overshot := decoded(size) > characters:
            # A decoder may learn that a sequence is invalid only from the byte after it, and then
            # gives the characters for both at once. That byte belongs to the next read.
            decoded(size := size - 1)
        pending, flags = decoder.getstate()
        return Place(before.end_byte + size - (0 if overshot else len(pending)), flags)
