"""Ways to cut a subscription's output into pieces: lines, and chunks as they came."""

import codecs
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import length_hint
from typing import AnyStr, Generic, NamedTuple

from cuprum._io.subscription import Subscription

_LINE_ENDS = {False: re.compile("\n"), True: re.compile("\r\n?|\n")}
_FIRST_WINDOW = 256


class WholeLines(Generic[AnyStr]):
    """Holds the end of one stream back until its line is complete."""

    def __init__(self, newline: AnyStr, longest: int = sys.maxsize) -> None:
        self._newline: AnyStr = newline
        self._longest = longest
        self._held: list[AnyStr] = []
        self.held_size = 0

    def take(self, data: AnyStr, is_last: bool) -> AnyStr:
        """What can be passed on now. Only at the end, or past ``longest``, is it half a line."""
        lines, newline, rest = data.rpartition(self._newline)
        if is_last or (not newline and self.held_size + len(data) > self._longest):
            lines, newline, rest = data, data[:0], data[:0]
        elif not newline:
            self._held.append(data)
            self.held_size += len(data)
            return newline
        self._held += lines, newline
        whole = data[:0].join(self._held)
        self._held, self.held_size = [rest], len(rest)
        return whole


class _Batch(NamedTuple):
    """Lines that have been split off, and are being handed out through ``unread``."""

    lines: list[str]
    unread: Iterator[str]
    start: int
    text: str


class Lines:
    """The lines of one pipe. For the caller's side, one reader at a time.

    Lines are split in batches, so that no Python code runs between one and the next. Before
    anything else reads the subscription, ``settle`` consumes those that were really taken.
    """

    def __init__(self, source: Subscription) -> None:
        self.source = source
        self.overflowed = False
        """A line was too long. Those before it were returned, and no more will be."""
        limit = source.settings.max_output
        self._limit = sys.maxsize if limit is None else limit
        self._is_utf8 = codecs.lookup(source.settings.encoding).name == "utf-8"
        self._cr = False
        self._batch: _Batch | None = None
        self._searched = 0
        """There is no line ending between the read position and this."""
        self._after_cr = -1
        """A newline at this position would be the second half of a CRLF."""
        self._window = _FIRST_WINDOW

    def copy(self) -> "Lines":
        other = Lines(self.source.copy())
        if self._batch is not None:
            other.source.consume(self._taken_until(self._batch))
        other._after_cr = self._after_cr
        return other

    @property
    def unfinished_end(self) -> int:
        """From the read position to here lies the start of a line whose end has not come."""
        return self._search_from()

    def clean_end(self) -> int | None:
        """The end of the output so far, in bytes, if ``take_line_at`` can go on from there."""
        self.settle()
        source, end = self.source, self.source.buffer.end
        is_clean = self._is_utf8 and source.is_read_up_to(end) and self._after_cr != source.position
        return end if is_clean else None

    def take_line_at(self, byte: int) -> str | None:
        """A short cut for a reply that came in one read, which needs no batch and no decoder."""
        chunk = self.source.buffer.read(byte, self._limit)
        if chunk is None or not (size := chunk.data.find(b"\n") + 1):
            return None
        line = chunk.data[:size].decode("utf-8", self.source.settings.errors)
        self.source.skip_bytes(byte + size)
        return line[:-1].removesuffix("\r")

    def is_unterminated(self) -> bool:
        """Whether the latest line came from the end of the pipe, with no line ending."""
        return self._batch is not None and not self._batch.text.endswith("\n")

    def waiting(self, cr: bool) -> Iterator[str] | None:
        """The rest of the latest batch, if there is any."""
        if cr == self._cr and self._batch is not None and length_hint(self._batch.unread):
            return self._batch.unread
        self.settle()
        if cr != self._cr:
            self._searched, self._cr = 0, cr
        return None

    def settle(self) -> None:
        if (batch := self._batch) is not None:
            if length_hint(batch.unread):
                self._searched, self._window = 0, _FIRST_WINDOW
            self.source.consume(self._taken_until(batch))
            self._batch = None
            batch.lines.clear()

    def next_order(self) -> int | None:
        """When the output that ``step`` would look at arrived. None if there is none."""
        source, start = self.source, self._search_from()
        if source.ends_at(start) and start > source.position and not self.overflowed:
            return 0
        return None if self.overflowed else source.order_at(start)

    def step(self) -> Iterator[str] | None:
        """Look at a little more output, and return the lines that it completes, if any."""
        source, start = self.source, self._search_from()
        text = source.text_at(start, self._window)
        self._window = min(self._window * 2, 1 << 20)
        if start == self._after_cr == source.position and text.startswith("\n"):
            source.consume(start + 1)
            return None
        end = max(text.rfind("\n"), text.rfind("\r") if self._cr else -1) + 1
        if end or source.ends_at(start + len(text)):
            return self._split(source.text_between(source.position, start + (end or len(text))))
        if text:
            self._searched = start + len(text)
            # A last carriage return may turn out to be half of the line's ending.
            self.overflowed = self._searched - source.position - (text[-1] == "\r") > self._limit
        return None

    def _split(self, text: str) -> Iterator[str] | None:
        plain = text.replace("\r\n", "\n") if "\r" in text else text
        lines = (plain.replace("\r", "\n") if self._cr else plain).split("\n")
        if not lines[-1]:
            lines.pop()
        if len(text) > self._limit and any(len(line) > self._limit for line in lines):
            count = next(n for n, line in enumerate(lines) if len(line) > self._limit)
            lines, text, self.overflowed = lines[:count], text[: self._length(text, count)], True
        start = self.source.position
        self._after_cr = start + len(text) if self._cr and text.endswith("\r") else -1
        self._batch = _Batch(lines, iter(lines), start, text)
        return self._batch.unread if lines else None

    def _search_from(self) -> int:
        return max(self._searched, self.source.position)

    def _taken_until(self, batch: _Batch) -> int:
        if not (left := length_hint(batch.unread)):
            return batch.start + len(batch.text)
        return batch.start + self._length(batch.text, len(batch.lines) - left)

    def _length(self, text: str, lines: int) -> int:
        endings = islice(_LINE_ENDS[self._cr].finditer(text), lines)
        return max((ending.end() for ending in endings), default=0)


def next_lines(pipes: Sequence[Lines], cr: bool) -> Iterator[str] | None:
    """Some lines that are ready, oldest first. Those that the caller does not take stay."""
    for pipe in pipes:
        if lines := pipe.waiting(cr):
            return lines
    while not any_overflowed(pipes):
        heads = [(order, n) for n, p in enumerate(pipes) if (order := p.next_order()) is not None]
        if not heads:
            break
        pipe = pipes[min(heads)[1]]
        if lines := pipe.step():
            return lines
        pipe.settle()
    return None


def any_overflowed(pipes: Sequence[Lines]) -> bool:
    return any(pipe.overflowed for pipe in pipes)


def next_chunk(
    sources: Sequence[Subscription], size: int = sys.maxsize
) -> tuple[int, bytes] | None:
    """Take the oldest bytes that wait in any of them. The number says in which."""
    chunks = [source.buffer.read(source.byte_position(), size) for source in sources]
    heads = [(chunk.order, number, chunk) for number, chunk in enumerate(chunks) if chunk]
    if not heads:
        return None
    _, number, chunk = min(heads)
    sources[number].skip_bytes(chunk.start + len(chunk.data))
    return number, chunk.data
