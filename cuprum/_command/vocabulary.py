"""Follows text through a set of forms, where each character may have any of its spellings.

Text can be ambiguous: ``%25`` may be one character of a secret, or three. So there is a set of
*cursors*, one for each reading, and each character of the text moves them all. This is a
nondeterministic automaton, and :mod:`matcher` makes it fast.

The forms are kept in a sorted list, which serves as a trie that costs nothing to build: those that
share a prefix are next to each other.

Base64 may be wrapped into lines. If any line break could lie inside a form, a stream would have to
hold back the end of most lines. So only a break after a full line of Base64 can, and
:func:`with_wraps_marked` swaps those for characters of their own before the text is read.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

from cuprum._command.secret_forms import PIECE_LENGTH
from cuprum._command.spellings import (
    ESCAPE_STARTS,
    ESCAPED_LINE_BREAKS,
    QUOTE_SPLICES,
    as_bytes,
    spellings,
    with_further_escapes,
)

FULL_LINE = 60
"""The usual encoders wrap Base64 after 60, 64 or 76 digits."""

# No decoder makes these lone surrogates, so they are free for marking.
_CR_MARK, _LF_MARK = "\ud80d", "\ud80a"
_WRAPS = {_CR_MARK: "\r", _LF_MARK: "\n"}
# Each pattern starts with the break and looks back, which lets ``re`` skip from line to line.
_WRAPPING_CR = re.compile(rf"\r(?<=[\w+/-]{{{FULL_LINE}}}\r)", re.ASCII)
_WRAPPING_LF = re.compile(rf"\n(?:(?<=[\w+/-]{{{FULL_LINE}}}\n)|(?<={_CR_MARK}\n))", re.ASCII)

Cursor: TypeAlias = tuple["Vocabulary", str, str, bool]
"""The vocabulary, the prefix of a form that has been read, what has been read of the next spelling,
and whether a separator may come next."""


def with_wraps_marked(text: str, before: str) -> str:
    """Replace each line break that may wrap Base64 with a marker character.

    ``before`` is the text that came earlier, in which the first line may have begun.
    """
    marked = _WRAPPING_LF.sub(_LF_MARK, _WRAPPING_CR.sub(_CR_MARK, before + text))
    return marked[len(before) :]


def advance(cursors: Iterable[Cursor], character: str) -> tuple[set[Cursor], set[str]]:
    """The cursors that can go on after this character, and the forms that it completes."""
    moved: set[Cursor] = set()
    completed: set[str] = set()
    written = _WRAPS.get(character, character)
    for cursor in cursors:
        vocabulary, prefix, pending, may_separate = cursor
        if written != character and vocabulary.is_base64 and prefix:
            moved.add(cursor)
        read = pending + written
        spelt, is_unfinished = vocabulary.read(prefix, read)
        for longer in spelt:
            is_form, has_longer = _look_up(vocabulary.forms, longer)
            if is_form:
                completed.add(longer)
            if has_longer:
                moved.add((vocabulary, longer, "", True))
        if may_separate:
            is_separator, has_longer = _look_up(vocabulary.separators, read)
            is_unfinished |= has_longer
            if is_separator:
                moved.add((vocabulary, prefix, "", False))
        if is_unfinished:
            moved.add((vocabulary, prefix, read, may_separate))
    return moved, completed


class Vocabulary:
    """Sorted forms, as they are written in text or, given an ``encoding``, in bytes."""

    def __init__(self, forms: Sequence[str], encoding: str | None, is_base64: bool) -> None:
        self.forms = forms
        self.is_base64 = is_base64
        self.separators = with_further_escapes(
            ESCAPED_LINE_BREAKS if is_base64 else QUOTE_SPLICES, encoding
        )
        """One of these may stand between two characters of a form."""
        self._encoding = encoding

    def read(self, prefix: str, text: str) -> tuple[list[str], bool]:
        """Try the text as the spelling of the character that follows ``prefix`` in a form.

        Return ``prefix`` extended by each character that it spells, and whether it is also the
        start of a longer spelling.
        """
        if self._spells_only_itself(text):
            return [prefix + text], False
        spelt, is_unfinished = [], False
        for character in self._characters_after(prefix):
            is_spelling, has_longer = _look_up(spellings(character, self._encoding), text)
            is_unfinished |= has_longer
            if is_spelling:
                spelt.append(prefix + character)
        return spelt, is_unfinished

    def entries(self, text: str) -> Iterator[tuple[int, str, bool]]:
        """The places where text whose start was cut off could join a form, even inside an escape.

        Each is a tuple: how many characters of the text finish the spelling that was cut, the
        prefix of the form up to there, and whether that prefix is the whole form.
        """
        ending_at: dict[int, set[str]] = {0: set(self._alphabet)}
        for character in self._alphabet:
            for length in _overlaps(spellings(character, self._encoding), text):
                ending_at.setdefault(length, set()).add(character)
        for length in _overlaps(self.separators, text):
            ending_at[length] = ending_at[0]

        for length, characters in ending_at.items():
            # Most places are ruled out by the next character, which is cheaper than a cursor.
            required = self._characters_at_start(text[length:])
            for form in self.forms:
                if form[-1] in characters:
                    yield length, form, True
                for following in required:
                    end = 0
                    while 0 < (end := form.find(following, end + 1)) < len(form):
                        if form[end - 1] in characters:
                            yield length, form[:end], False

    def _characters_at_start(self, text: str) -> list[str]:
        """The characters that the text may begin by spelling, where "" stands for any."""

        def begins_with_any(candidates: Iterable[str]) -> bool:
            return any(text.startswith(each[: len(text)]) for each in candidates)

        if self._spells_only_itself(text[:1]):
            return [text[0]]
        if begins_with_any(self.separators):
            return [""]
        return [each for each in self._alphabet if begins_with_any(spellings(each, self._encoding))]

    @cached_property
    def _alphabet(self) -> frozenset[str]:
        return frozenset("".join(self.forms))

    @cached_property
    def _is_ascii(self) -> bool:
        return all(map(str.isascii, self.forms))

    def _spells_only_itself(self, text: str) -> bool:
        """A shortcut for most characters, which saves working out any spellings."""
        if len(text) != 1 or text in ESCAPE_STARTS or self._encoding not in (None, "utf-8"):
            return False
        return self._encoding is None or text.isascii() or self._is_ascii

    def _characters_after(self, prefix: str) -> Iterator[str]:
        forms, length = self.forms, len(prefix) + 1
        index = bisect_right(forms, prefix)
        while index < len(forms) and forms[index].startswith(prefix):
            longer = forms[index][:length]
            yield longer[-1]
            index = bisect_right(forms, longer, index, key=lambda form: form[:length])


class LiteralVocabulary(Vocabulary):
    """The forms of very long secrets, in which each character stands only for itself."""

    def __init__(self, forms: Iterable[str], encoding: str | None) -> None:
        super().__init__(sorted(as_bytes(forms, encoding) if encoding else forms), None, False)
        self.separators = ()

    def read(self, prefix: str, text: str) -> tuple[list[str], bool]:
        return [prefix + text], False

    def entries(self, text: str) -> Iterator[tuple[int, str, bool]]:
        """The longest start of the text that lies in a form. The next whole piece overlaps that."""
        forms = self.forms
        for length in range(1, min(len(text), PIECE_LENGTH) + 1):
            start = text[:length]
            if forms := [form for form in forms if start in form]:
                yield length, start, True


def _look_up(ordered: Sequence[str], text: str) -> tuple[bool, bool]:
    """Whether the text is in the sorted list, and whether a longer entry starts with it."""
    index = bisect_right(ordered, text)
    is_there = index > 0 and ordered[index - 1] == text
    return is_there, index < len(ordered) and ordered[index].startswith(text)


def _overlaps(candidates: Iterable[str], text: str) -> Iterator[int]:
    """For each place in a candidate from which the text matches it, the length of that match."""
    for candidate in candidates:
        start = -1
        while (start := candidate.find(text[0], start + 1)) >= 0:
            suffix = candidate[start : start + len(text)]
            if text.startswith(suffix):
                yield len(suffix)
