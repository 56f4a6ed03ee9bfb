"""Ways to take one piece from a subscription: through a match, through a separator, or by size.

A frame is the piece that one read wants, from the read position on. It looks at each byte once,
however the output is cut up, and consumes nothing until it is told to. Frames are for the caller's
side, one reader at a time.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol, TypeAlias, TypeVar

from cuprum._io.subscription import FIRST_STEP, LONGEST_STEP, Subscription, TextAhead
from cuprum._results.text import ShownText

LOOK_BACK = 8192
"""How many characters of what has been searched a regex gets to see again as more comes."""
_CONTEXT = 256
"""How many more are kept before those, for look-behinds, and so that ``^`` cannot match there."""

_T_co = TypeVar("_T_co", covariant=True)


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
    """Which of the patterns matched."""
    match: re.Match[str] = field(repr=False)
    """For its groups. Its positions count from the start of the text that was searched last."""
    before: str = field(repr=False)
    """The text that was consumed before the match."""


class Frame(Protocol[_T_co]):
    """What one read wants of one pipe."""

    is_too_long: bool
    """It does not end within ``max_output``."""

    def look(self) -> int | None:
        """Look at what has come. If the frame is whole, say when its end arrived."""

    def value(self) -> _T_co: ...

    def consume(self) -> None: ...

    def is_current(self) -> bool:
        """Whether the read position is still where it begins."""


class _Match(NamedTuple):
    """A match, and where it lies in the text as it was written. The earliest sorts first."""

    start: int
    pattern: int
    end: int
    match: re.Match[str]


class ThroughMatch:
    """The text through the earliest match of some patterns. A ``str`` is literal."""

    def __init__(self, source: Subscription, patterns: Sequence[Expected]) -> None:
        self.is_too_long = False
        self._ahead = TextAhead(source)
        self._patterns = {
            index: re.compile(re.escape(each)) if isinstance(each, str) else each
            for index, each in enumerate(patterns)
            if not isinstance(each, _EndOfStream)
        }
        lengths = [len(p) if isinstance(p, str) else LOOK_BACK for p in patterns if p is not EOF]
        self._look_back = max(lengths, default=0)
        self._longest = source.longest_read
        self._step = FIRST_STEP
        self._searched = 0, ""
        """Up to where, and the last of that text. They change together."""
        self._found: _Match

    def look(self) -> int | None:
        ahead, arrived = self._ahead, self._ahead.source.buffer.end
        while True:
            position, tail = self._searched
            if position == ahead.length:
                ahead.extend(self._step)
                self._step = min(self._step * 2, LONGEST_STEP)
            end = min(ahead.length, self._longest)
            window = tail + ahead.between(position, end)
            best = self._earliest(window, max(len(tail) - self._look_back, 0))
            more = end < self._longest and ahead.next_order() is not None
            # Near the window's end, text that has already come may lengthen a match, or undo it.
            if best and not (more and best.start >= len(window) - self._look_back):
                offset = position - len(tail)
                self._found = best._replace(start=offset + best.start, end=offset + best.end)
                return ahead.order_before(self._found.end)
            self._searched = end, window[-self._look_back - _CONTEXT :]
            self.is_too_long = end >= self._longest
            if not more or (not best and ahead.end_byte > arrived):  # A flood has no end.
                return None

    def _earliest(self, text: str, start: int) -> _Match | None:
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
        self._ahead.source.move_to(self._ahead.place_at(self._found.end))

    def is_current(self) -> bool:
        return self._ahead.is_current

    def take_the_rest(self) -> str:
        """For a stream that has ended with no match."""
        ahead = self._ahead
        rest = ahead.between(0, ahead.length)
        ahead.source.move_to(ahead.place_at(ahead.length))
        return rest


class ThroughShownMatch(ThroughMatch):
    """The same, but a pattern may also match the text without its escape sequences."""

    def _earliest(self, text: str, start: int) -> _Match | None:
        as_written = super()._earliest(text, start)
        if "\x1b" not in text:
            return as_written
        self._look_back = max(self._look_back, LOOK_BACK)  # A literal can now be much longer.
        shown = ShownText(text)
        found = super()._earliest(shown.text, shown.index_of(start))
        if found is not None:
            first = shown.written_at(found.start)
            end = shown.written_at(found.end - 1) + 1 if found.end > found.start else first
            found = found._replace(start=first, end=end)
        return min(filter(None, (as_written, found)), key=lambda each: each[:2], default=None)


class _Bytes:
    """What the frames of bytes share."""

    def __init__(self, source: Subscription) -> None:
        self.is_too_long = False
        self._source = source
        self._start = self._end = source.place.byte
        self._origin = source.place

    def value(self) -> bytes:
        return self._source.buffer.between(self._start, self._end)

    def consume(self) -> None:
        self._source.skip_to(self._end)

    def is_current(self) -> bool:
        return self._source.place is self._origin

    def _ends_at(self, end: int) -> int:
        self._end = end
        last = self._source.buffer.read(end - 1, 1)
        return 0 if last is None else last.order


class OfSize(_Bytes):
    """So many bytes."""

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


class ThroughSeparator(_Bytes):
    """The bytes through the first separator."""

    def __init__(self, source: Subscription, separator: bytes) -> None:
        super().__init__(source)
        self._separator = separator
        self._stop = self._start + source.longest_read
        self._searched = self._start

    def look(self) -> int | None:
        source, step = self._source, FIRST_STEP
        arrived = min(source.buffer.end, self._stop)
        while self._searched < arrived:
            start = max(self._searched - len(self._separator) + 1, self._start)
            end = min(self._searched + step, arrived)
            if (index := source.buffer.between(start, end).find(self._separator)) >= 0:
                return self._ends_at(start + index + len(self._separator))
            self._searched, step = end, min(step * 2, LONGEST_STEP + len(self._separator))
        source.note_seen(arrived)
        self.is_too_long = arrived == self._stop
        return None
