"""One subscriber's read position in a pipe's buffer, in bytes and in text."""

import sys
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from cuprum._engine.buffer import Buffer, Cursor
from cuprum._engine.system import Callback
from cuprum._options.settings import Settings
from cuprum._results.decoding import new_decoder

_FIRST_WINDOW = 256


class _Mark(NamedTuple):
    """A point in the stream, with all that is needed to decode on from it."""

    byte: int
    character: int
    decoder_state: tuple[bytes, int]


class _Piece(NamedTuple):
    """The text between two marks."""

    start: _Mark
    end: _Mark
    order: int = 0
    text: str = ""
    is_last: bool = False


class Subscription:
    """For the caller's side, one reader at a time.

    Looking at text moves nothing. Only ``consume`` and ``skip_bytes`` move the read position, each
    by one assignment, so a read that times out or is interrupted takes nothing away.
    """

    def __init__(self, buffer: Buffer, settings: Settings, notify: Callback) -> None:
        """``notify`` tells the supervisor that there may be room for more."""
        self.buffer = buffer
        self.cursor = Cursor(0)
        self.settings = settings
        self._notify = notify
        self._decoder = new_decoder(settings.encoding, settings.errors)
        start = _Mark(0, 0, self._decoder.getstate())
        self._pieces = [_Piece(start, start)]
        """What has been decoded, from the piece that holds the read position."""
        self._consumed = 0
        self._seen = 0
        """How far a read of bytes has looked."""
        self._window = _FIRST_WINDOW

    def open(self) -> None:
        self.buffer.cursors.append(self.cursor)

    def close(self) -> None:
        if self.cursor in self.buffer.cursors:
            self.buffer.cursors.remove(self.cursor)
        self.report_progress()

    def copy(self) -> "Subscription":
        """A second one at the same position, to look ahead with. It is not yet open."""
        other = Subscription(self.buffer, self.settings, self._notify)
        other._pieces, other._consumed = self._pieces.copy(), self._consumed
        other.report_progress()
        return other

    def report_progress(self) -> None:
        pieces = self._pieces
        start = pieces[0].start  # A read of bytes may yet want the half character before it.
        self.cursor.needed = start.byte - len(start.decoder_state[0])
        self.cursor.seen = max(pieces[-1].end.byte, self._seen)
        if self.buffer.held:
            self._notify()

    @property
    def missed(self) -> int:
        """How many bytes were dropped before they were seen."""
        return max(self.buffer.start - self._pieces[-1].end.byte, 0)

    # Text. Positions count characters.

    @property
    def position(self) -> int:
        return max(self._consumed, self._pieces[0].start.character)

    @property
    def decoded_bytes(self) -> int:
        return self._pieces[-1].end.byte

    def consume(self, position: int) -> None:
        self._consumed = position
        self._pieces = self._pieces[self._index_of(position) :]
        self.report_progress()

    def is_read_up_to(self, byte: int) -> bool:
        end = self._pieces[-1].end
        return end.byte == byte and self.position >= end.character and not end.decoder_state[0]

    def order_at(self, position: int) -> int | None:
        """When what lies there arrived. None if ``text_at`` would have nothing new to tell."""
        last = self._pieces[-1]
        if position < last.end.character:
            return self._pieces[self._index_of(position)].order
        closed, chunk = self.buffer.closed, self.buffer.read(last.end.byte, 1)
        if chunk is not None:
            return chunk.order
        return last.order if closed and not last.is_last and not self.missed else None

    def text_at(self, position: int, size: int = sys.maxsize) -> str:
        """Some of the text from there on. It may be empty, as after half a character."""
        if position >= self._pieces[-1].end.character:
            self._decode_more()
        piece = self._pieces[self._index_of(position)]
        offset = position - piece.start.character
        return piece.text[offset : offset + size]

    def text_between(self, start: int, end: int) -> str:
        pieces = self._pieces[self._index_of(start) : self._index_of(end) + 1]
        return "".join(
            [p.text[max(start - p.start.character, 0) : end - p.start.character] for p in pieces]
        )

    def ends_at(self, position: int) -> bool:
        return self._pieces[-1].is_last and position >= self._pieces[-1].end.character

    def _index_of(self, position: int) -> int:
        return bisect_right(self._pieces, position, key=lambda piece: piece.start.character) - 1

    def _decode_more(self) -> None:
        if (order := self.order_at(self._pieces[-1].end.character)) is None:
            return
        # Little at first, in case the next read wants bytes, and more while text is wanted.
        start, self._window = self._pieces[-1].end, min(self._window * 2, 1 << 20)
        chunk = self.buffer.read(start.byte, self._window)
        if chunk is None and self.missed:
            return
        data = b"" if chunk is None else chunk.data
        self._decoder.setstate(start.decoder_state)
        text = self._decoder.decode(data, final=not data)
        end = _Mark(start.byte + len(data), start.character + len(text), self._decoder.getstate())
        self._pieces.append(_Piece(start, end, order, text, is_last=not data))
        self.report_progress()

    # Bytes

    def byte_position(self) -> int:
        """It gives up the text that was decoded and not consumed."""
        piece = self._pieces[self._index_of(self.position)]
        if len(self._pieces) > 1 or piece.end != piece.start:
            self._restart_at(*self._locate(piece, self.position - piece.start.character))
        return self._pieces[0].start.byte

    def note_seen(self, position: int) -> None:
        """The bytes before it no longer count as waiting, so the child is not held for them."""
        self._seen = position
        self.report_progress()

    def skip_bytes(self, position: int) -> None:
        """Move the read position to that byte."""
        self._restart_at(position, self._pieces[-1].end.decoder_state[1])

    def _restart_at(self, byte: int, decoder_flags: int) -> None:
        # The count of characters jumps ahead, so that no position from before is valid after.
        mark = _Mark(byte, self._pieces[-1].end.character + 1, (b"", decoder_flags))
        self._pieces, self._window = [_Piece(mark, mark)], _FIRST_WINDOW
        self.report_progress()

    def _locate(self, piece: _Piece, characters: int) -> tuple[int, int]:
        """The byte that follows so many characters of a piece, and the decoder's flags there."""
        start = piece.start
        data = self.buffer.between(start.byte, piece.end.byte) if characters else b""

        def decoded(size: int) -> int:
            self._decoder.setstate(start.decoder_state)
            return len(self._decoder.decode(data[:size]))

        size = bisect_left(range(len(data)), characters, key=decoded)
        if overshot := decoded(size) > characters:
            # A bad sequence is only found out by the byte after it, which is not consumed.
            decoded(size := size - 1)
        pending, flags = self._decoder.getstate()
        is_pending_unread = not overshot and not (piece.is_last and characters)
        return start.byte + size - len(pending) * is_pending_unread, flags
