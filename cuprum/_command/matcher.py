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
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from cuprum._command.quoting import Codec
from cuprum._command.secret_forms import SHORTEST_PART, forms_of
from cuprum._command.vocabulary import (
    FULL_LINE,
    Cursor,
    LiteralVocabulary,
    Vocabulary,
    advance,
    with_wraps_marked,
)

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
