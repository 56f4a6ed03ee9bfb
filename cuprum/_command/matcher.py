"""Finds all the secrets of a set in one pass, with one dictionary look-up for each character.

This is the Aho-Corasick automaton of every way to write every form of every secret. Its state is
the longest ending of the text so far that begins one of those. Each state has a *fallback*, which
is the state of the next longest such ending, so a mismatch never sends us back over the text.

There are far too many ways to write a secret for the automaton to be built ahead. So a transition
is worked out when the text first needs it, by moving the cursors of :mod:`vocabulary`, and is then
remembered. Ordinary output soon needs no new ones. Output that keeps needing them is slower by a
bounded factor, and all transitions are forgotten whenever they outgrow a budget.

Threads share a matcher without a lock. A state never changes its meaning, so if two threads work
out the same transition, or one forgets what another is using, that only costs time.
"""

import codecs
import re
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import TypeAlias

from cuprum._command.quoting import Codec
from cuprum._command.secret_forms import (
    ESCAPE_STARTS,
    ESCAPED_LINE_BREAKS,
    PIECE_LENGTH,
    QUOTE_SPLICES,
    SHORTEST_PART,
    as_bytes,
    forms_of,
    spellings,
    with_further_escapes,
)

# Follows text through a set of forms, where each character may have any of its spellings.
#
# Text can be ambiguous: ``%25`` may be one character of a secret, or three. So there is a set of
# *cursors*, one for each reading, and each character of the text moves them all. This is a
# nondeterministic automaton, and :mod:`matcher` makes it fast.
#
# The forms are kept in a sorted list, which serves as a trie that costs nothing to build: those
# that share a prefix are next to each other.
#
# Base64 may be wrapped into lines. If any line break could lie inside a form, a stream would have
# to hold back the end of most lines. So only a break after a full line of Base64 can, and
# :func:`with_wraps_marked` swaps those for characters of their own before the text is read.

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


Span: TypeAlias = tuple[int, int]

_BUDGET_BYTES = 32 << 20
# These are rough sizes, in bytes.
_TRANSITION_SIZE, _CURSOR_SIZE, _STATE_SIZE, _FORM_SIZE = 40, 100, 500, 8


class _State(dict[str, "_State"]):
    """A state of the automaton. As a dictionary, it maps a character to the next state."""

    __slots__ = ("completed", "cursors", "fallback", "matched", "matcher", "text", "undecided")

    def __init__(
        self,
        matcher: "Matcher",
        text: str,
        cursors: Iterable[Cursor],
        completed: Iterable[str] = (),
        fallback: "_State | None" = None,
    ) -> None:
        self.matcher = matcher
        self.text = text
        self.cursors = tuple(cursors)
        self.completed = tuple(completed)
        self.fallback = fallback
        matched, undecided = (0, 0) if fallback is None else (fallback.matched, fallback.undecided)
        self.matched: int = len(text) if self.completed else matched
        """The length of the longest ending of ``text`` that is a whole form."""
        self.undecided: int = len(text) if self.cursors else undecided
        """The length of the longest ending of ``text`` that could still grow into one."""

    def __missing__(self, character: str) -> "_State":
        return self.matcher.add_transition(self, character)


class Matcher:
    """Searches text or, if ``binary``, bytes that are given as Latin-1 characters."""

    LOOK_BEHIND = FULL_LINE + 1
    """How much of the text before a scan can matter to it."""

    def __init__(self, secrets: frozenset[str], codec: Codec, binary: bool) -> None:
        self._forms = {secret: forms_of(secret, codec) for secret in secrets}
        plain = sorted({form for forms in self._forms.values() for form in forms.plain})
        base64 = sorted({form for forms in self._forms.values() for form in forms.base64})
        literal = {form for forms in self._forms.values() for form in forms.literal}
        names = ("utf-8", sys.getfilesystemencoding(), codec[0])
        encodings = {codecs.lookup(name).name if binary else None for name in names}
        self._vocabularies = [
            Vocabulary(forms, encoding, forms is base64)
            for encoding in encodings
            for forms in (plain, base64)
        ]
        self._vocabularies += [LiteralVocabulary(literal, each) for each in encodings if literal]
        self._start = _State(self, "", [(each, "", "", False) for each in self._vocabularies])
        self._states: dict[str, _State] = {}
        self.size = _FORM_SIZE * sum(map(len, (plain, base64, literal))) + _STATE_SIZE * len(
            secrets
        )

    def scan(self, text: str, before: str = "") -> tuple[list[Span], int]:
        """The spans that hold secrets, and the length of the ending that could still become one."""
        spans: list[Span] = []
        state = self._start
        for end, character in enumerate(with_wraps_marked(text, before), 1):
            state = state[character]
            if state.matched:
                start = end - state.matched
                while spans and spans[-1][1] >= start:
                    start = min(start, spans.pop()[0])
                spans.append((start, end))
        return spans, state.undecided

    def scan_excerpt(
        self, text: str, cut_start: bool | None, cut_end: bool | None, before: str = ""
    ) -> list[Span]:
        """The spans that hold a secret, or a part of one at either end. They may overlap.

        ``cut_start`` and ``cut_end`` are explained at ``masking.Cuts``.
        """
        if cut_start:
            before = "A" * FULL_LINE  # What was cut off may have begun a full line of Base64.
        spans, last = self.scan(text, before)
        if cut_end is not None and _is_worth_masking(last, cut_end):
            spans.append((len(text) - last, len(text)))
        if cut_start is not None and text:
            first = self._part_at_start(with_wraps_marked(text, before))
            if _is_worth_masking(first, cut_start):
                spans.append((0, first))
        return spans

    def secrets_in(self, text: str) -> set[str]:
        state = self._start
        found: set[str] = set()
        for character in with_wraps_marked(text, ""):
            state = ending = state[character]
            while ending.matched and ending.fallback is not None:
                found.update(ending.completed)
                ending = ending.fallback
        return {
            each for each, forms in self._forms.items() if not all(map(found.isdisjoint, forms))
        }

    def _part_at_start(self, text: str) -> int:
        """How many characters at the start of the text could be the remainder of a cut secret.

        That is the longest start that ends a form, or the whole text if it lies inside one.
        """
        longest = 0
        joining: defaultdict[int, set[Cursor]] = defaultdict(set)
        for vocabulary in self._vocabularies:
            for length, prefix, is_whole in vocabulary.entries(text):
                if is_whole:
                    longest = max(longest, length)
                else:
                    joining[length].add((vocabulary, prefix, "", True))
        cursors = joining.pop(0, set())
        for end, character in enumerate(text, 1):
            cursors, completed = advance(cursors, character)
            cursors.update(joining.pop(end, ()))
            if completed:
                longest = max(longest, end)
            if not cursors and not joining:
                return longest
        return len(text)

    def add_transition(self, state: _State, character: str) -> _State:
        """Work out which state follows ``state`` on this character, and remember it.

        The answer depends on the same transition of the state's fallback, which may be missing too.
        So we follow the fallbacks to one that has it, and fill in the others on the way back.
        """
        incomplete: list[_State] = []
        link: _State | None = state
        target = None
        while link is not None and (target := link.get(character)) is None:
            incomplete.append(link)
            link = link.fallback
        if target is None:
            target = self._start

        size = _TRANSITION_SIZE * len(incomplete)
        for source in reversed(incomplete):
            text = source.text + character
            if (known := self._states.get(text)) is not None:
                target = known
            elif any(moved := advance(source.cursors, character)):
                target = self._states[text] = _State(self, text, *moved, fallback=target)
                size += _STATE_SIZE + len(text) + _CURSOR_SIZE * len(target.cursors)
            source[character] = target
        _budget.charge(self, size)
        return target

    def forget(self) -> None:
        """Drop every transition.

        States refer to each other in cycles. Emptying them frees their memory at once, without
        waiting for the garbage collector.
        """
        states, self._states = self._states, {}
        for state in [self._start, *states.copy().values()]:
            state.clear()


def _is_worth_masking(length: int, cut: bool) -> bool:
    return length >= (1 if cut else SHORTEST_PART)


class _Budget:
    """One bound on what all matchers remember, so that it does not grow with their number."""

    def __init__(self) -> None:
        self._used = 0
        self._matchers: set[Matcher] = set()

    def charge(self, matcher: Matcher, size: int) -> None:
        if matcher not in self._matchers:
            self._matchers.add(matcher)
            # Our reference keeps the matcher alive, so its own size is charged too. The charge is
            # capped, or a huge matcher would use up the budget with each transition.
            size += min(matcher.size, _BUDGET_BYTES // 4)
        self._used += size
        if self._used > _BUDGET_BYTES:
            matchers, self._matchers, self._used = self._matchers, set(), 0
            for each in matchers.copy():
                each.forget()


_budget = _Budget()

matcher_for = lru_cache(64)(Matcher)
