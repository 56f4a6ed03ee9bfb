"""Finds where one read of a stream ends: at a match, at a separator, or after so many bytes.

A *frame* is the stretch of output that one call of ``expect``, ``read`` or ``read_until`` will
return. It starts at the subscription's position, and each class here has its own rule for where it
ends. The reader calls ``look`` whenever output arrives, until the frame is complete. A frame
remembers how far it has searched, so output that comes in small pieces is not searched from the
start each time. It consumes nothing until ``consume`` is called, so a read that times out loses
nothing. Only one thread or task may use a frame at a time.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, TypeAlias

from cuprum._command.escape_sequences import ShownText
from cuprum._io.subscription import FIRST_STEP, LONGEST_STEP, Subscription, TextAhead

LOOK_BACK = 8192
"""When more text comes, a regex also sees this many characters of the text that was already
searched, since a match may have begun there."""
_CONTEXT = 256
"""We keep this many more characters before those. No match may start in them, but look-behinds can
see them, and they stop ``^`` from matching where we cut the text."""


class _EndOfStream(Enum):
    """The type of ``EOF``."""

    EOF = "EOF"

    def __repr__(self) -> str:
        return "EOF"


EOF = _EndOfStream.EOF
Expected: TypeAlias = str | re.Pattern[str] | _EndOfStream


@dataclass(frozen=True)
class Found:
    """What :meth:`Process.expect` found."""

    index: int
    """The position, among the patterns that you gave, of the one that matched."""
    match: re.Match[str] = field(repr=False)
    """The ``re.Match``, from which you can get a regex's groups. Do not use its positions as
    offsets into the output, since they count from the start of the text that was searched last."""
    before: str = field(repr=False)
    """The text that was read before the match."""


class Frame:
    """The stretch of one pipe's output that one read is waiting for, by default as bytes."""

    is_too_long = False
    """True once it is clear that the frame does not end within ``max_output``."""

    def __init__(self, source: Subscription) -> None:
        self._source = source
        self._origin = source.place
        self._start = self._end = source.place.byte

    def look(self) -> int | None:
        """Search the output that has come, and return None if the frame is not yet complete.

        Otherwise return the order of the chunk that completed it. A read of several pipes compares
        those to find the frame that was complete first.
        """
        raise NotImplementedError

    def value(self) -> object:
        """What the read returns. Call it only after ``look`` has found the frame complete."""
        return self._source.buffer.between(self._start, self._end)

    def consume(self) -> None:
        """Move the subscription's position past the complete frame."""
        self._source.skip_to(self._end)

    def is_current(self) -> bool:
        """Whether the subscription is still at the position where this frame starts."""
        return self._source.place is self._origin

    def _ends_at(self, end: int) -> int:
        """Record where the frame ends, and return the order of the chunk that has its last byte."""
        self._end = end
        last = self._source.buffer.read(end - 1, 1)
        return 0 if last is None else last.order


class _Match(NamedTuple):
    """A match, and where it lies in the text as it was written. The earliest sorts first."""

    start: int
    pattern: int
    end: int
    match: re.Match[str]


class ThroughMatch(Frame):
    """A frame that ends with the earliest match of any of the patterns. A ``str`` is literal."""

    def __init__(self, source: Subscription, patterns: Sequence[Expected]) -> None:
        super().__init__(source)
        self._ahead = TextAhead(source)
        self._patterns = {
            index: re.compile(re.escape(each)) if isinstance(each, str) else each
            for index, each in enumerate(patterns)
            if not isinstance(each, _EndOfStream)
        }
        lengths = [len(p) if isinstance(p, str) else LOOK_BACK for p in patterns if p is not EOF]
        self._look_back = max(lengths, default=0)
        self._step = FIRST_STEP
        self._searched = 0, ""
        """The character index up to which we have searched, and the text just before that index.
        They are one tuple so that an interruption cannot update one without the other."""
        self._found: _Match

    def look(self) -> int | None:
        ahead, arrived, longest = self._ahead, self._source.buffer.end, self._source.longest_read
        while True:
            position, tail = self._searched
            if position == ahead.length:
                ahead.extend(self._step)
                self._step = min(self._step * 2, LONGEST_STEP)
            end = min(ahead.length, longest)
            window = tail + ahead.between(position, end)
            best = self._earliest(window, max(len(tail) - self._look_back, 0))
            more = end < longest and ahead.next_order() is not None
            # Near the window's end, text that has already come may lengthen a match, or undo it.
            if best and not (more and best.start >= len(window) - self._look_back):
                offset = position - len(tail)
                self._found = best._replace(start=offset + best.start, end=offset + best.end)
                return ahead.order_before(self._found.end)
            self._searched = end, window[-self._look_back - _CONTEXT :]
            self.is_too_long = end >= longest
            # Stop at the output that had arrived when this call began. A child that prints without
            # pause would otherwise keep us here, and the caller could never time out.
            if not more or (not best and ahead.end_byte > arrived):
                return None

    def _earliest(self, text: str, start: int) -> _Match | None:
        """The match that starts first, from ``start`` on. In a tie, the first pattern wins."""
        best = None
        for index, pattern in self._patterns.items():
            match = pattern.search(text, start)
            if match and (best is None or match.start() < best.start):
                best = _Match(match.start(), index, match.end(), match)
        return best

    def value(self) -> Found:
        start, index, _, match = self._found
        return Found(index, match, self._ahead.between(0, start))

    def consume(self) -> None:
        self._source.move_to(self._ahead.place_at(self._found.end))

    def take_the_rest(self) -> str:
        """Consume and return all the decoded text, for a stream that has ended with no match."""
        rest = self._ahead.between(0, self._ahead.length)
        self._source.move_to(self._ahead.place_at(self._ahead.length))
        return rest


class ThroughShownMatch(ThroughMatch):
    """Like ``ThroughMatch``, but a pattern may also match the text as a terminal shows it.

    That is the text without its escape sequences, such as colour codes.
    """

    def _earliest(self, text: str, start: int) -> _Match | None:
        as_written = super()._earliest(text, start)
        if "\x1b" not in text:
            return as_written
        # With escape sequences inside it, the match of a literal can be far longer than the
        # literal.
        self._look_back = max(self._look_back, LOOK_BACK)
        shown = ShownText(text)
        found = super()._earliest(shown.text, shown.index_of(start))
        if found is not None:
            # Convert the match's indexes back to those of the text that has the escape sequences.
            first = shown.written_at(found.start)
            end = shown.written_at(found.end - 1) + 1 if found.end > found.start else first
            found = found._replace(start=first, end=end)
        return min(filter(None, (as_written, found)), key=lambda each: each[:2], default=None)


class OfSize(Frame):
    """A frame of exactly ``size`` bytes."""

    def __init__(self, source: Subscription, size: int) -> None:
        super().__init__(source)
        self.is_too_long = size > source.longest_read
        self._size = size

    def look(self) -> int | None:
        if self.is_too_long:
            return None
        if (arrived := self._source.buffer.end) >= self._start + self._size:
            return self._ends_at(self._start + self._size)
        self._source.note_seen(arrived)
        return None


class ThroughSeparator(Frame):
    """A frame that ends with the first occurrence of a separator, and includes it."""

    def __init__(self, source: Subscription, separator: bytes) -> None:
        super().__init__(source)
        self._separator = separator
        self._stop = self._start + source.longest_read
        self._searched = self._start

    def look(self) -> int | None:
        source, step = self._source, FIRST_STEP
        arrived = min(source.buffer.end, self._stop)
        while self._searched < arrived:
            # Go back a little, since the separator may have begun in what we have already searched.
            start = max(self._searched - len(self._separator) + 1, self._start)
            end = min(self._searched + step, arrived)
            if (index := source.buffer.between(start, end).find(self._separator)) >= 0:
                return self._ends_at(start + index + len(self._separator))
            self._searched, step = end, min(step * 2, LONGEST_STEP + len(self._separator))
        source.note_seen(arrived)
        self.is_too_long = arrived == self._stop
        return None
