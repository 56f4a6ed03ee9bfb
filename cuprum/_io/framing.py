"""Cuts a stream into lines, a chunk at a time."""

import copy
import sys

from cuprum._options.options import Settings


class LineSplitter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._decoder = settings.decoder()
        self._limit = sys.maxsize if settings.max_output is None else settings.max_output
        self._parts: list[str] = []
        self._length = 0
        self._after_cr = False
        self.overflowed = False
        """A line was too long. Those before it were returned, and no more will be."""

    @property
    def unfinished(self) -> str:
        return "".join(self._parts)

    def clone(self) -> "LineSplitter":
        clone = copy.copy(self)
        clone._parts = self._parts.copy()
        clone._decoder = self._settings.decoder()
        clone._decoder.setstate(self._decoder.getstate())
        return clone

    def split(self, data: bytes, cr: bool = False) -> list[str]:
        """The lines that ``data`` completes. Empty data is the end of the stream."""
        if self.overflowed:
            return []
        text = self._decoder.decode(data, final=not data)
        if text and self._parts and self._parts[-1].endswith("\r"):
            self._parts[-1] = self._parts[-1][:-1]  # It may be half of a CRLF.
            self._length -= 1
            text = "\r" + text
        elif text and self._after_cr:
            text = text.removeprefix("\n")
            self._after_cr = False
        if "\r" in text:
            self._after_cr = cr and text.endswith("\r")
            text = text.replace("\r\n", "\n")
            if cr:
                text = text.replace("\r", "\n")

        longest_possible = self._length + len(text)
        lines = text.split("\n")
        rest = lines.pop()
        if lines:
            lines[0] = self.unfinished + lines[0]
            self._parts, self._length = [], 0
        if rest:
            self._parts.append(rest)
            self._length += len(rest)
        if not data and self._length:
            lines.append(self.unfinished)
            self._parts, self._length = [], 0
        return self._within_limit(lines) if longest_possible > self._limit else lines

    def _within_limit(self, lines: list[str]) -> list[str]:
        for index, line in enumerate(lines):
            if len(line) > self._limit:
                self.overflowed = True
                return lines[:index]
        possible_ending = bool(self._parts) and self._parts[-1].endswith("\r")
        self.overflowed = self._length - possible_ending > self._limit
        return lines
