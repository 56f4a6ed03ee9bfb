"""Finds and removes the escape sequences that a program writes for a terminal, such as colours."""

import re
from bisect import bisect_right
from itertools import accumulate

# The syntax of escape sequences is that of ECMA-48. A sequence that lacks its terminator stops at
# the end of the line at the latest, so that a stray escape character cannot hide later output.
ESCAPE = r"""
    \x1b (?: \[ [0-?]*+ [ -/]*+ [@-~]?                      # colours, movements, modes
           | [\]PX^_] [^\x07\x1b\n]*+ (?: \x07 | \x1b\\ )?  # titles, links, images
           | [ -/]*+ [0-~]? )                               # character sets, and the rest
"""
COLOUR = r"\x1b\[[0-9;:]*m"


def without_escapes(text: str) -> str:
    return re.sub(f"(?x){ESCAPE}", "", text) if "\x1b" in text else text


class ShownText:
    """A text with its escape sequences removed, which can map positions to and from the original.

    ``written`` is the original, and ``text`` is what is left of it. That lets a caller search
    ``text``, and then find the match in the original.
    """

    def __init__(self, written: str) -> None:
        # The escape sequences divide the text into parts, and are the odd pieces here. Part ``n``
        # starts at ``_written[n]`` in the original, and at ``_shown[n]`` in ``text``.
        pieces = re.split(f"(?x)({ESCAPE})", written)
        self._written = [0, *accumulate(map(len, pieces))][::2]
        self._shown = [0, *accumulate(map(len, pieces[:-1:2]))]
        self.text = "".join(pieces[::2])

    def written_at(self, index: int) -> int:
        """The position in the original of the character ``text[index]``."""
        part = bisect_right(self._shown, index) - 1
        return self._written[part] + index - self._shown[part]

    def written_span(self, span: tuple[int, int]) -> tuple[int, int]:
        """The start and the end in the original of a part of ``text`` that is not empty."""
        return self.written_at(span[0]), self.written_at(span[1] - 1) + 1

    def index_of(self, written: int) -> int:
        """The index in ``text`` of the first character from that position of the original on."""
        part = bisect_right(self._written, written) - 1
        index = self._shown[part] + written - self._written[part]
        return min([index, *self._shown[part + 1 : part + 2]])
