"""Turns a program's output into plain text.

There are two steps. :func:`new_decoder` decodes bytes that arrive in pieces. The rest of the file
deals with what a program writes for a terminal: :func:`as_displayed` removes escape sequences and
replays cursor movements, to get what a person would see.
"""

import codecs
import re
import sys
from typing import Any

from cuprum._command.escape_sequences import COLOUR, ESCAPE

_BYTE_ORDERS = ("le", "be") if sys.byteorder == "little" else ("be", "le")
"""This machine's byte order comes first, since ``bytes.decode`` assumes it if there is no BOM."""


def new_decoder(encoding: str, errors: str) -> codecs.IncrementalDecoder:
    """A decoder for output that comes in pieces, which agrees with decoding all of it at once."""
    name = codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        return _OptionalBomDecoder([f"{name}-{order}" for order in _BYTE_ORDERS], errors)
    if name == "utf-8-sig":
        return _OptionalBomDecoder(["utf-8"], errors)
    return codecs.getincrementaldecoder(encoding)(errors)


class _OptionalBomDecoder(codecs.IncrementalDecoder):
    """A decoder that picks one of ``encodings`` by the byte-order mark, or else uses the first.

    That is what ``bytes.decode`` does, whereas the standard incremental decoders raise if the
    byte-order mark is missing. It is for one thread at a time.
    """

    def __init__(self, encodings: list[str], errors: str) -> None:
        super().__init__(errors)
        self._marks = ["\ufeff".encode(each) for each in encodings]
        self._decoders = [codecs.getincrementaldecoder(each)(errors) for each in encodings]
        self._pending = b""
        self._choice = -1
        """The index of the encoding, or -1 until enough bytes have come to choose one."""

    def decode(self, input: Any, final: bool = False) -> str:
        data, self._pending = self._pending + input, b""
        if self._choice < 0:
            may_be_a_mark = any(mark.startswith(data) and mark != data for mark in self._marks)
            if may_be_a_mark and not final:
                self._pending = data
                return ""
            self._choice = next((n for n, m in enumerate(self._marks) if data.startswith(m)), 0)
            data = data.removeprefix(self._marks[self._choice])
        decoder = self._decoders[self._choice]
        # We keep any unfinished character in ``_pending``, and not in the inner decoder, so that
        # ``getstate`` and ``setstate`` have only our own two attributes to deal with.
        decoder.reset()
        text = decoder.decode(data, final)
        self._pending = decoder.getstate()[0]
        return text

    def getstate(self) -> tuple[bytes, int]:
        return self._pending, self._choice + 1

    def setstate(self, state: tuple[bytes, int]) -> None:
        self._pending, self._choice = state[0], state[1] - 1


# Escape sequences and cursor movements

_MOVEMENT = r"\r | \x08 | \x1b\[ [0-9]{0,9} [A-GJK]"
"""The codes that ``_Screen`` replays: those that move the cursor, and those that erase."""
_CONTROL = r"[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_FARTHEST_JUMP = 500
"""A movement adds no spaces beyond this column, or one short escape could fill our memory."""


_RESET = "\x1b[0m"
_MOST_COLOURS = 16


class Colours:
    """Keeps the colours of one program's output from leaking into what is printed in between."""

    def __init__(self) -> None:
        self._codes: list[str] = []
        """The codes since the last reset, each once. Sending them again restores the colours."""

    def confined(self, text: str) -> str:
        """The text, with each line starting in the colours that it needs, and ending in none."""
        if not self._codes and "\x1b" not in text:
            return text
        return re.sub(r"[^\n]+", self._confined_line, text)

    def _confined_line(self, line: re.Match[str]) -> str:
        restored = "".join(self._codes)
        for code in re.findall(COLOUR, line[0]):
            kept = [each for each in self._codes[-_MOST_COLOURS:] if each != code]
            self._codes = [*kept, code] if code[2:-1].strip("0;") else []
        return restored + line[0] + _RESET * bool(self._codes)


def as_displayed(text: str) -> str:
    """The text with each redrawn line as it ended, and no control character but newline and tab."""
    # Remove all the escape sequences and control characters that are not movements.
    text = re.sub(f"(?x)(?={_CONTROL})(?!{_MOVEMENT})(?:{ESCAPE}|.)", "", text)
    text = text.replace("\r\n", "\n")
    screen, position = _Screen(), 0
    for movement in re.finditer(f"(?x){_MOVEMENT}", text):
        screen.write(text[position : movement.start()])
        screen.move(movement[0])
        position = movement.end()
    if not position:
        return text
    screen.write(text[position:])
    return screen.text()


class _Screen:
    """Enough of a terminal to replay progress bars. It never wraps a line or scrolls one away."""

    def __init__(self) -> None:
        self._rows: list[str | list[str]] = [""]
        """A row becomes a list of its characters when it has to be changed in place."""
        self._redrawn: set[int] = set()
        """The numbers of the rows in which some text was overwritten."""
        self._row = 0
        self._column = 0

    def write(self, text: str) -> None:
        first, *others = text.split("\n")
        self._overwrite(first)
        for line in others:
            self._row, self._column = self._row + 1, 0
            if self._row < len(self._rows):
                self._overwrite(line)
            else:
                self._rows.append(line)
                self._column = len(line)

    def move(self, code: str) -> None:
        """Carry out one code that ``_MOVEMENT`` has matched.

        The last letter says what it does. A, B, C and D move up, down, right and left. E and F go
        to the start of a later or an earlier row, and G goes to a column. K erases in the row, and
        J erases in the screen.
        """
        code = {"\r": "\x1b[G", "\b": "\x1b[D"}.get(code, code)
        kind, number = code[-1], int(code[2:-1] or 0)
        steps = max(number, 1)
        if kind in "AF":
            self._row = max(self._row - steps, 0)
        elif kind in "BE":
            self._row = min(self._row + steps, len(self._rows) - 1)
        elif kind == "K" or (kind == "J" and not number):
            # A request to clear the whole screen is ignored, so that earlier output stays.
            self._erase(number)
            if kind == "J":
                del self._rows[self._row + 1 :]
        column = {"C": self._column + steps, "D": self._column - steps, "G": steps - 1}
        wanted = 0 if kind in "EF" else column.get(kind, self._column)
        self._column = max(min(wanted, max(len(self._rows[self._row]), _FARTHEST_JUMP)), 0)

    def text(self) -> str:
        """What is on the screen.

        Programs blank out the rest of a redrawn line with spaces, so we strip those.
        """
        rows = enumerate(row if isinstance(row, str) else "".join(row) for row in self._rows)
        return "\n".join([row.rstrip(" ") if n in self._redrawn else row for n, row in rows])

    def _overwrite(self, text: str) -> None:
        if text:
            row = self._current_row()
            if self._column < len(row):
                self._redrawn.add(self._row)
            row += " " * (self._column - len(row))
            row[self._column : self._column + len(text)] = text
            self._column += len(text)

    def _erase(self, part: int) -> None:
        """Erase in the current row: 0 is from the cursor on, 1 is up to it, and 2 is all."""
        row = self._current_row()
        if part == 1 and self._column + 1 < len(row):
            row[: self._column + 1] = " " * (self._column + 1)
        else:
            del row[0 if part else self._column :]

    def _current_row(self) -> list[str]:
        if isinstance(row := self._rows[self._row], str):
            row = self._rows[self._row] = list(row)
        return row
