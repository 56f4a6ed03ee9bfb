"""Builds a regular expression that finds the places where a secret could begin.

``matcher.py`` uses it to skip over ordinary output. It may match where there is no secret, which
only costs time, but it must never miss one.
"""

import re
from collections.abc import Iterable
from itertools import groupby

BEGINNING = 4
"""How many characters of the text are looked at, to rule out that a secret begins there."""
BASE64_DIGIT = r"[\w+/-]"
_BREAKS = r"\r\n"


def pattern_for(beginnings: Iterable[str], wrap: str) -> re.Pattern[str]:
    """A pattern for any of these texts, or for the start of one that a line break interrupts.

    ``wrap`` is a look-behind, which says whether the line break before it may do that. It must be
    false unless a line of ``BASE64_DIGIT`` comes before the break.
    """
    ordered = sorted(set(beginnings))

    def class_at(index: int) -> str:
        characters = {text[index : index + 1] for text in ordered}
        breaks = _BREAKS if index else ""
        return "." if "" in characters else f"[{re.escape(''.join(characters))}{breaks}]"

    def trie(texts: list[str], depth: int) -> str:
        """``re`` would try a flat list one by one, so texts that start alike share a branch."""
        if len(texts[0]) == depth:
            return ""
        branches = [
            re.escape(character) + trie([*group], depth + 1)
            for character, group in groupby(texts, lambda text: text[depth])
        ]
        # Most texts begin with an escape, which no wrap can follow. Leaving that branch out for
        # them halves the time that the pattern takes to compile.
        may_wrap = bool(re.fullmatch(f"{BASE64_DIGIT}+", texts[0][:depth]))
        return f"(?:{'|'.join(branches + [f'[{_BREAKS}]{wrap}'] * may_wrap)})"

    # Branches are still slow, and sets of characters are fast. So we first test three characters
    # against the sets that they have to be in, and only then go back for the trie.
    quick = f"{class_at(0)}{class_at(1)}(?={class_at(2)}|(?<=[{_BREAKS}]))"
    return re.compile(f"{quick}(?<=(?={trie(ordered, 0)})..)", re.ASCII | re.DOTALL)
