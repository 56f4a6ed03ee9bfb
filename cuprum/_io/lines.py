"""Splits output into lines.

``Lines`` hands out the lines of a subscription, for ``Process.lines``, ``on_line`` and the like. It
splits many lines off at once, as a *batch*, and gives the reader a plain list iterator over them. A
line is *taken* once the reader has got it from that iterator, and is *consumed* only later, when
the subscription's position is moved past it.

``WholeLines`` is for writers. It holds back the unfinished last line of a stream, so that only
whole lines are passed on.
"""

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
"""The pattern that ends a line, for each value of ``LineStyle.cr``."""


class LineStyle(NamedTuple):
    """The options of ``Process.lines``."""

    cr: bool = False
    keepends: bool = False


PLAIN = LineStyle()


class _Batch(NamedTuple):
    """Lines that were split off ``text``, and are being handed out through ``unread``."""

    lines: list[str]
    unread: Iterator[str]
    text: str
    ahead: TextAhead


class Lines:
    """The lines of one pipe. Only one thread or task may read them at a time.

    Lines are split in batches, so that no Python code runs between one line and the next. This
    means that the subscription's position lags behind the reader. Any other kind of read has to
    call ``consume_taken`` first, or it would get the taken lines again.
    """

    def __init__(self, source: Subscription) -> None:
        self.source = source
        self.overflowed = False
        """True once a line has exceeded ``max_output``. The lines before it are still handed out,
        but none after them."""
        self._limit = source.longest_read
        self._is_utf8 = codecs.lookup(source.settings.encoding).name == "utf-8"
        self._style = PLAIN
        self._batch: _Batch | None = None
        self._unfinished: TextAhead | None = None
        self._after_cr: Place | None = None
        """The position just after a carriage return that ended a batch. A newline there is the
        second half of a CRLF, and must not count as an empty line."""
        self._step = FIRST_STEP

    def copy(self) -> "Lines":
        """Return an independent reader that starts after the lines which have been taken."""
        # Another thread may be reading these lines, and may reset ``_batch`` at any moment. So we
        # fetch it only once, and change nothing here, as ``consume_taken`` would.
        batch = self._batch
        place = self.source.place if batch is None else batch.ahead.place_at(self._taken(batch))
        other = Lines(self.source.copy_at(place))
        other._after_cr = self._after_cr
        return other

    @property
    def unfinished(self) -> TextAhead:
        """The text that has been decoded so far of a line whose end has not been seen."""
        if self._unfinished is None or not self._unfinished.is_current:
            self._unfinished = TextAhead(self.source)
        return self._unfinished

    def take_short_line(self) -> str | None:
        """Consume and return the next line if it lies whole in one chunk, and is UTF-8.

        This is a fast path for ``Process.request``, and saves a quarter of a request's time. None
        means that the caller has to use ``next_lines``.
        """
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
        """Return the lines of the latest batch that are yet to be taken.

        If there are none, or they were split in another style, finish that batch and return None.
        """
        if style == self._style and self._batch is not None and length_hint(self._batch.unread):
            return self._batch.unread
        self.consume_taken()
        if style != self._style:
            self._unfinished, self._style = None, style
        return None

    def consume_taken(self) -> None:
        """Move the subscription past the lines that were taken, and discard the batch.

        The lines that were not taken stay in the buffer, for the next read of any kind.
        """
        if (batch := self._batch) is None:
            return
        taken = self._taken(batch)
        self.source.move_to(batch.ahead.place_at(taken))
        self._batch = self._unfinished = None
        if taken < len(batch.text):  # Its reader wanted only a few lines, and so may the next.
            self._step = FIRST_STEP
        elif self._style == LineStyle(cr=True) and batch.text.endswith("\r"):
            self._after_cr = self.source.place
        # Someone may still hold the batch's iterator. Emptying the list ends that iterator, which
        # would otherwise yield lines that the next read also gets.
        batch.lines.clear()

    def next_order(self) -> int | None:
        """The order of the output that ``step`` would look at next, or None if there is none."""
        if self.overflowed:
            return None
        ahead = self.unfinished
        # If the stream has ended in the middle of a line, that last line is ready now.
        return 0 if ahead.is_complete and ahead.length else ahead.next_order()

    def step(self) -> Iterator[str] | None:
        """Look at a little more output, and return the lines that it completes, if any."""
        ahead, cr = self.unfinished, self._style.cr
        start, text = ahead.length, ahead.extend(self._step)
        self._step = min(self._step * 2, LONGEST_STEP)
        if start == 0 and self._after_cr is self.source.place and text.startswith("\n"):
            # Skip the second half of a CRLF, whose first half has already ended a line.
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
        """Make a new batch from the text, ending before the first line that is too long, if any."""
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
        """How many characters of the batch's text belong to the lines that have been taken."""
        left = length_hint(batch.unread)
        return self._length(batch.text, len(batch.lines) - left) if left else len(batch.text)

    def _length(self, text: str, lines: int) -> int:
        """How many characters the first ``lines`` lines of the text have, with their endings."""
        endings = islice(_LINE_ENDS[self._style.cr].finditer(text), lines)
        return max((ending.end() for ending in endings), default=0)


def next_lines(pipes: Sequence[Lines], style: LineStyle = PLAIN) -> Iterator[str] | None:
    """Return an iterator of lines that are ready, from the pipe whose output came first.

    Return None if no line is ready, or if the next one is too long. Lines that the caller does not
    take from the iterator are offered again by the next call.
    """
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


class LineTooLong(Exception):
    """The next line has exceeded ``max_output``."""


def take_lines(style: LineStyle, pipes: Sequence[Lines]) -> Iterator[str] | None:
    """Like ``next_lines``, but raise ``LineTooLong`` if that is why there is no line."""
    if (lines := next_lines(pipes, style)) is None and any_overflowed(pipes):
        raise LineTooLong
    return lines


def any_overflowed(pipes: Sequence[Lines]) -> bool:
    return any(pipe.overflowed for pipe in pipes)


class WholeLines(Generic[AnyStr]):
    """Holds back the unfinished last line of one stream until the rest of that line has come."""

    def __init__(self, newline: AnyStr, longest: int = sys.maxsize) -> None:
        self._newline: AnyStr = newline
        self._longest = longest
        self._held: list[AnyStr] = []
        self.held_size = 0

    def take(self, data: AnyStr, is_last: bool) -> AnyStr:
        """Add ``data``, and return the whole lines that can now be passed on.

        An unfinished line is released only at the end of the stream, or if it exceeds ``longest``.
        """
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
