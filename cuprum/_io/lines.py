"""Cuts output into lines: to hand them out one by one, or to pass on only whole ones."""

import codecs
import io
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import length_hint
from typing import AnyStr, Generic, NamedTuple

from cuprum._io.subscription import FIRST_STEP, LONGEST_STEP, Place, Subscription, TextAhead

_LINE_ENDS = {False: re.compile("\n"), True: re.compile("\r\n?|\n")}


class LineStyle(NamedTuple):
    """The options of ``Process.lines``."""

    cr: bool = False
    keepends: bool = False


PLAIN = LineStyle()


class _Batch(NamedTuple):
    """Lines that have been split off, and are being handed out through ``unread``."""

    lines: list[str]
    unread: Iterator[str]
    text: str
    ahead: TextAhead


class Lines:
    """The lines of one pipe. For the caller's side, one reader at a time.

    Lines are split in batches, so that no Python code runs between one and the next. Before
    anything else reads the subscription, ``consume_taken`` moves it past those that were taken.
    """

    def __init__(self, source: Subscription) -> None:
        self.source = source
        self.overflowed = False
        """A line was too long. Those before it were returned, and no more will be."""
        self._limit = source.longest_read
        self._is_utf8 = codecs.lookup(source.settings.encoding).name == "utf-8"
        self._style = PLAIN
        self._batch: _Batch | None = None
        self._unfinished: TextAhead | None = None
        self._after_cr: Place | None = None
        """A newline at this place would be the second half of a CRLF."""
        self._step = FIRST_STEP

    def copy(self) -> "Lines":
        """To look ahead with, while another thread may be reading this one."""
        batch = self._batch
        place = self.source.place if batch is None else batch.ahead.place_at(self._taken(batch))
        other = Lines(self.source.copy_at(place))
        other._after_cr = self._after_cr
        return other

    @property
    def unfinished(self) -> TextAhead:
        """The start of a line whose end has not been seen."""
        if self._unfinished is None or not self._unfinished.is_current:
            self._unfinished = TextAhead(self.source)
        return self._unfinished

    def take_short_line(self) -> str | None:
        """A short cut for a reply that came in one read. It saves a quarter of a request's time."""
        source = self.source
        chunk = source.buffer.read(source.place.byte, self._limit)
        if chunk is None or not self._is_utf8 or self._batch or self._after_cr is source.place:
            return None
        if not (size := chunk.data.find(b"\n") + 1):
            return None
        source.skip_to(chunk.start + size)
        return chunk.data[:size].decode("utf-8", source.settings.errors)[:-1].removesuffix("\r")

    def is_unterminated(self) -> bool:
        """Whether the latest line came from the end of the pipe, with no line ending."""
        return self._batch is not None and not self._batch.text.endswith("\n")

    def untaken(self, style: LineStyle) -> Iterator[str] | None:
        """The rest of the latest batch, if there is any."""
        if style == self._style and self._batch is not None and length_hint(self._batch.unread):
            return self._batch.unread
        self.consume_taken()
        if style != self._style:
            self._unfinished, self._style = None, style
        return None

    def consume_taken(self) -> None:
        if (batch := self._batch) is None:
            return
        taken = self._taken(batch)
        self.source.move_to(batch.ahead.place_at(taken))
        self._batch = self._unfinished = None
        if taken < len(batch.text):  # Its reader wanted only a few lines, and so may the next.
            self._step = FIRST_STEP
        elif self._style == LineStyle(cr=True) and batch.text.endswith("\r"):
            self._after_cr = self.source.place
        batch.lines.clear()

    def next_order(self) -> int | None:
        """When the output that ``step`` would look at arrived. None if there is none."""
        if self.overflowed:
            return None
        ahead = self.unfinished
        return 0 if ahead.is_complete and ahead.length else ahead.next_order()

    def step(self) -> Iterator[str] | None:
        """Look at a little more output, and return the lines that it completes, if any."""
        ahead, cr = self.unfinished, self._style.cr
        start, text = ahead.length, ahead.extend(self._step)
        self._step = min(self._step * 2, LONGEST_STEP)
        if start == 0 and self._after_cr is self.source.place and text.startswith("\n"):
            self.source.move_to(ahead.place_at(1))
            return None
        last_cr = text.rfind("\r") if cr else -1
        if cr and self._style.keepends:
            # A line is given with its whole ending, so a last CR waits for the character after it.
            start = max(start - 1, 0)
            text = ahead.between(start, ahead.length)
            last_cr = text.rfind("\r", 0, -1)
        end = max(text.rfind("\n"), last_cr) + 1
        if end or (ahead.is_complete and ahead.length):
            return self._split(ahead.between(0, start + (end or len(text))), ahead)
        if text:
            # A last carriage return may turn out to be half of the line's ending.
            self.overflowed = ahead.length - (text[-1] == "\r") > self._limit
        return None

    def _split(self, text: str, ahead: TextAhead) -> Iterator[str] | None:
        plain, limit = text.replace("\r\n", "\n") if "\r" in text else text, self._limit
        lines = (plain.replace("\r", "\n") if self._style.cr else plain).split("\n")
        if not lines[-1]:
            lines.pop()
        if len(text) > limit and max(map(len, lines)) > limit:
            count = next(n for n, line in enumerate(lines) if len(line) > limit)
            lines, text, self.overflowed = lines[:count], text[: self._length(text, count)], True
        if self._style.keepends:
            lines = io.StringIO(text, newline="" if self._style.cr else "\n").readlines()
        self._batch = _Batch(lines, iter(lines), text, ahead)
        return self._batch.unread if lines else None

    def _taken(self, batch: _Batch) -> int:
        """How many characters lie behind the lines that have been handed out."""
        left = length_hint(batch.unread)
        return self._length(batch.text, len(batch.lines) - left) if left else len(batch.text)

    def _length(self, text: str, lines: int) -> int:
        endings = islice(_LINE_ENDS[self._style.cr].finditer(text), lines)
        return max((ending.end() for ending in endings), default=0)


def next_lines(pipes: Sequence[Lines], style: LineStyle = PLAIN) -> Iterator[str] | None:
    """Some lines that are ready, oldest first. Those that the caller does not take stay."""
    for pipe in pipes:
        if lines := pipe.untaken(style):
            return lines
    while not any_overflowed(pipes):
        heads = [(order, n) for n, p in enumerate(pipes) if (order := p.next_order()) is not None]
        if not heads:
            break
        pipe = pipes[min(heads)[1]]
        if lines := pipe.step():
            return lines
        pipe.consume_taken()
    return None


def any_overflowed(pipes: Sequence[Lines]) -> bool:
    return any(pipe.overflowed for pipe in pipes)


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
