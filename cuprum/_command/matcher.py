"""Searches text for all the secrets of a set at once, however their characters are escaped.

``secret_forms.py`` says what to look for. A *form* is a text that gives a secret away, such as its
Base64. A *spelling* is one way to write a character, such as ``%40`` for ``@``. We look for every
form, with any spelling at each of its characters. This file does that in two layers.

The first layer is slow and simple. A *vocabulary* is a list of forms, and a *cursor* records how
far the text has got into one of them. Text can be ambiguous: ``%25`` may be one character of a
secret, or three. So there is a cursor for each possible reading, and :func:`advance` moves them all
by one character. This is a nondeterministic automaton.

The second layer, :class:`Matcher`, caches those moves, so that a character costs one dictionary
look-up. It is an Aho-Corasick automaton. Its state stands for the longest suffix of the text so far
that is the beginning of a form. Each state has a *fallback*, which is the state for the next
longest such suffix, so a mismatch never sends us back over the text.

There are far too many ways to write a secret for that automaton to be built ahead. So a transition
is worked out when the text first needs it, and is then remembered. Ordinary output soon needs no
new transitions. Output that keeps needing them is slower by a bounded factor, and all transitions
are forgotten whenever they outgrow a memory budget.

Even a look-up for each character is slow in Python, so a scan skips text in two ways. A regular
expression finds the next place where a form could begin, and the automaton reads only from there.
And where the text is a long secret, character for character, a plain comparison finds how far.

Threads share a matcher without a lock, so one thread may scan while others add transitions or
forget them all. A signal handler that masks text can do the same in the middle of a scan. That is
safe for these reasons:

- A matcher's secrets never change. A run that gains a secret gets a different matcher.
- A scan keeps its current state in a local variable, and nothing about it in the matcher.
- Apart from its transitions, a state is never changed once it is built, and all that it holds
  follows from its ``text``. Two threads may each build a state for the same text, and either state
  gives the same answers.
- A transition is only a cached result. A scan that finds one missing works it out again.
- A race can change when the regular expression is built, which never changes what a scan finds.
"""

import codecs
import re
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import compress, count
from operator import ne
from typing import TypeAlias

from cuprum._command.quoting import Codec, Span
from cuprum._command.secret_beginnings import BASE64_DIGIT, BEGINNING, pattern_for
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

# Base64 may be wrapped into lines, so a line break can lie inside a Base64 form. If every line
# break could, a stream would have to hold back the end of most lines, in case a secret went on
# after it. So we allow only a break that follows a full line of Base64. Before the text is scanned,
# :func:`with_wraps_marked` replaces those breaks with marker characters, by which the automaton can
# tell them from other breaks.

FULL_LINE = 60
"""The fewest digits in a full line of Base64. The usual encoders wrap after 60, 64 or 76."""

# No decoder produces these lone surrogates, so real output cannot be mistaken for a marker.
_CR_MARK, _LF_MARK = "\ud80d", "\ud80a"
_WRAPS = {_CR_MARK: "\r", _LF_MARK: "\n"}
# Each pattern starts with the break and looks back, which lets ``re`` skip from line to line.
_AFTER_A_FULL_LINE = rf"(?<={BASE64_DIGIT}{{{FULL_LINE}}}[\r\n])"
_WRAPPING_CR = re.compile(rf"\r{_AFTER_A_FULL_LINE}", re.ASCII)
_WRAPPING_LF = re.compile(rf"\n(?:{_AFTER_A_FULL_LINE}|(?<={_CR_MARK}\n))", re.ASCII)

Cursor: TypeAlias = tuple["Vocabulary", str, str, bool]
"""One possible reading of the text, part of the way through a form. Its fields are:

- the vocabulary that the form belongs to;
- the prefix of the form that has been matched so far;
- the text read since then, which is an unfinished spelling or separator, such as ``%4``;
- whether a separator may come next. It may not at the start, or straight after another.
"""


def with_wraps_marked(text: str, before: str) -> str:
    """Replace each line break that may wrap Base64 with a marker character.

    ``before`` is the text that came earlier, in which the first line may have begun.
    """
    marked = _WRAPPING_LF.sub(_LF_MARK, _WRAPPING_CR.sub(_CR_MARK, before + text))
    return marked[len(before) :]


def advance(cursors: Iterable[Cursor], character: str) -> tuple[set[Cursor], bool]:
    """Move the cursors over one character of the text.

    Return the cursors that still match, and whether this character completes a form. A cursor can
    be dropped, or can turn into several if the character has several readings.
    """
    moved: set[Cursor] = set()
    completed = False
    written = _WRAPS.get(character, character)
    for cursor in cursors:
        vocabulary, prefix, pending, may_separate = cursor
        # A marked line break in the middle of Base64 can be skipped, which leaves the cursor as it
        # was.
        if written != character and vocabulary.is_base64 and prefix:
            moved.add(cursor)
        read = pending + written
        spelt, is_unfinished = vocabulary.read(prefix, read)
        for longer in spelt:
            is_form, has_longer = _look_up(vocabulary.forms, longer)
            completed |= is_form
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
    """A list of forms, with the rules for how their characters may be written.

    The forms must be sorted. Those that share a prefix are then next to each other, so the list
    serves as a trie that costs nothing to build.

    With an ``encoding``, the text to search is bytes in that encoding, each byte given as a Latin-1
    character. With None, the text has already been decoded.
    """

    def __init__(self, forms: Sequence[str], encoding: str | None, is_base64: bool) -> None:
        self.forms = forms
        self.is_base64 = is_base64
        separators = ESCAPED_LINE_BREAKS if is_base64 else QUOTE_SPLICES
        self.separators = with_further_escapes(separators, encoding)
        """Texts that may stand between two characters of a form, and that spell no character
        themselves. An example is the ``''`` where a shell closes and reopens its quotes."""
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
        """Find the places in the forms at which the text could begin, if its start was cut off.

        The cut may have fallen anywhere in a secret, even inside an escape. Each place is a tuple:
        how many characters of the text finish the spelling that was cut, the prefix of the form up
        to the end of that spelling, and whether that prefix is the whole form.
        """
        # ``ending_at[n]`` holds the characters whose spelling could end ``n`` characters into the
        # text. At 0 the cut fell between two spellings, so any character may have come before it.
        # The same is true after the rest of a separator.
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

    def beginnings(self, form: str, before: str = "") -> Iterator[str]:
        """The first ``BEGINNING`` characters of every way to write the form after ``before``."""
        if not form or len(before) >= BEGINNING:
            yield before[:BEGINNING]
            return
        separators = {each[: BEGINNING - len(before)] for each in self.separators if before}
        for separator in {"", *separators}:
            room = BEGINNING - len(before + separator)
            for spelling in {each[:room] for each in spellings(form[0], self._encoding)}:
                yield from self.beginnings(form[1:], before + separator + spelling)

    def _characters_at_start(self, text: str) -> list[str]:
        """The characters of the forms that the start of the text could be a spelling of.

        If the text may start with a separator, any character could come next. The answer is then
        the empty string, which ``str.find`` finds at every position.
        """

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
        """True if the text is one character that cannot be a part of another's spelling.

        Most characters are like that, and the caller then need not work out any spellings.
        """
        if len(text) != 1 or text in ESCAPE_STARTS or self._encoding not in (None, "utf-8"):
            return False
        return self._encoding is None or text.isascii() or self._is_ascii

    def _characters_after(self, prefix: str) -> Iterator[str]:
        """Each character that follows ``prefix`` in some form, once."""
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

    def beginnings(self, form: str, before: str = "") -> Iterator[str]:
        yield form[:BEGINNING]

    def entries(self, text: str) -> Iterator[tuple[int, str, bool]]:
        """Report each start of the text that lies inside some form as a complete match.

        There is no need to follow the text any further. A long secret is cut into overlapping
        pieces, so the ordinary scan finds the next whole piece, which overlaps this match.
        """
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
    """For each way in which the text could begin inside a candidate, the length of their overlap.

    For example, the text ``40abc`` overlaps the candidate ``%40`` by two characters.
    """
    for candidate in candidates:
        start = -1
        while (start := candidate.find(text[0], start + 1)) >= 0:
            suffix = candidate[start : start + len(text)]
            if text.startswith(suffix):
                yield len(suffix)


_BLOCK = 2 * PIECE_LENGTH
"""How many characters the automaton reads before a scan tries to skip again."""
_LONGEST_PIECE = 4 * PIECE_LENGTH
"""The most bytes that one piece of a long secret takes in UTF-8."""
_WORTH_A_PATTERN = 50_000
"""The pattern that finds beginnings takes some milliseconds for each secret to build. So a matcher
builds it only once it has been given this many characters for each secret."""
_MOST_FORMS_FOR_A_PATTERN = 200
"""If more forms than this begin differently, the pattern would be no faster than the automaton."""

_BUDGET_BYTES = 32 << 20
# Rough sizes in bytes, by which we estimate how much memory the matchers use.
_TRANSITION_SIZE, _CURSOR_SIZE, _STATE_SIZE, _FORM_SIZE = 40, 100, 500, 8


class _State(dict[str, "_State"]):
    """A state of the automaton. As a dictionary, it maps a character to the next state.

    ``text`` is the suffix of the scanned text that the state stands for. ``cursors`` are the
    readings of all of that suffix that could go on, and ``is_complete`` says that all of it spells
    a form. Shorter suffixes are covered by ``fallback``, which is None only in the start state.

    A state with no transitions is an empty dictionary, and so is false. Compare states with None.
    """

    __slots__ = ("cursors", "fallback", "matched", "matcher", "text", "undecided")

    def __init__(
        self,
        matcher: "Matcher",
        text: str,
        cursors: Iterable[Cursor],
        is_complete: bool = False,
        fallback: "_State | None" = None,
    ) -> None:
        self.matcher = matcher
        self.text = text
        self.cursors = tuple(cursors)
        self.fallback = fallback
        matched, undecided = (0, 0) if fallback is None else (fallback.matched, fallback.undecided)
        self.matched: int = len(text) if is_complete else matched
        """The length of the longest suffix of ``text`` that is a whole form, or 0."""
        self.undecided: int = len(text) if self.cursors else undecided
        """The length of the longest suffix of ``text`` that could still grow into a form."""

    def __missing__(self, character: str) -> "_State":
        return self.matcher.add_transition(self, character)


class Matcher:
    """The automaton for one set of secrets. Get one from ``matcher_for``, which caches them.

    If ``binary`` is true it searches bytes, which are given as a string of Latin-1 characters.
    """

    LOOK_BEHIND = FULL_LINE + 1
    """How many characters of earlier text a scan needs as ``before``, to recognise a full line of
    Base64 and its carriage return."""

    def __init__(self, secrets: frozenset[str], codec: Codec, binary: bool) -> None:
        all_forms = [forms_of(secret, codec) for secret in secrets]
        plain = sorted({form for forms in all_forms for form in forms.plain})
        base64 = sorted({form for forms in all_forms for form in forms.base64})
        literal = {form for forms in all_forms for form in forms.literal}
        names = ("utf-8", sys.getfilesystemencoding(), codec[0])
        encodings = {codecs.lookup(name).name if binary else None for name in names}
        self._vocabularies = [
            Vocabulary(forms, encoding, forms is base64)
            for encoding in encodings
            for forms in (plain, base64)
        ]
        self._vocabularies += [LiteralVocabulary(literal, each) for each in encodings if literal]
        whole = {text for forms in all_forms for text in forms.whole if text[_BLOCK:]}
        self._long_secrets = [*as_bytes(whole, "utf-8")] if binary else [*whole]
        self._until_pattern = _WORTH_A_PATTERN * len(secrets)
        self._start = _State(self, "", [(each, "", "", False) for each in self._vocabularies])
        self._states: dict[str, _State] = {}
        """Each state that has been built, apart from the start state, by its ``text``."""
        self.size = _FORM_SIZE * sum(map(len, (plain, base64, literal))) + _STATE_SIZE
        """An estimate of the bytes that the matcher uses before it has any transitions."""

    def scan(self, text: str, before: str = "") -> tuple[list[Span], int]:
        """Find the secrets in the text. ``before`` is explained at :func:`with_wraps_marked`.

        Return the spans that hold secrets, and the length of the suffix that could turn out to be
        the start of a secret if more text followed.
        """
        spans: list[Span] = []
        self._until_pattern -= len(text)
        pattern = self._beginnings if self._until_pattern < 0 else None
        # Positions count from the start of ``text``, so add ``offset`` for one in ``padded``.
        padded, offset = before + text, len(before)
        state, end = self._start, 0
        while (start := end) < len(text):
            if pattern is not None and state.undecided < BEGINNING:
                # The last few characters are too few to rule out, so the automaton reads those.
                match = pattern.search(padded, offset + end - state.undecided)
                next_start = len(text) if match is None else match.start() - offset
                if (start := max(min(next_start, len(text) - BEGINNING), end)) > end:
                    state = self._start
            earlier = padded[max(offset + start - self.LOOK_BEHIND, 0) : offset + start]
            block = with_wraps_marked(text[start : start + _BLOCK], earlier)
            for end, character in enumerate(block, start + 1):
                state = state[character]
                if state.matched:
                    first, last = end - state.matched, end
                    # Merge this match with the earlier ones that it overlaps or touches.
                    while spans and spans[-1][1] >= first:
                        first, last = min(first, spans[-1][0]), max(last, spans.pop()[1])
                    spans.append((first, last))
            # A match that is under way is lost if we skip, so it must not begin before the span.
            earliest = min(start, end - state.undecided)
            if not (spans and spans[-1][0] <= earliest and spans[-1][1] > end - PIECE_LENGTH):
                continue  # We are not in the middle of a long secret.
            resume = self._end_of_copy(text, end) - 2 * _LONGEST_PIECE
            if resume > end:
                # The automaton takes over again well before the copy ends. The first whole piece
                # that it finds there overlaps this span, and is merged with it.
                spans[-1] = spans[-1][0], resume + _LONGEST_PIECE
                state, end = self._start, resume
        return spans, state.undecided

    @cached_property
    def _beginnings(self) -> re.Pattern[str] | None:
        """Matches wherever a form could begin, and in few other places."""
        forms = {(each, form[:BEGINNING]) for each in self._vocabularies for form in each.forms}
        if not 0 < len(forms) <= _MOST_FORMS_FOR_A_PATTERN:
            return None
        texts = (text for each, form in forms for text in each.beginnings(form))
        return pattern_for(texts, _AFTER_A_FULL_LINE)

    def _end_of_copy(self, text: str, end: int) -> int:
        """If the block before ``end`` is a part of a long secret, where the text stops being so."""
        for secret in self._long_secrets:
            if (found := secret.find(text[end - PIECE_LENGTH : end])) >= 0:
                rest = secret[found + PIECE_LENGTH : found + len(text)]
                following = text[end : end + len(rest)]
                differences = compress(count(), map(ne, rest, following))
                return end + next(differences, min(len(rest), len(following)))
        return end

    def scan_excerpt(
        self, text: str, cut_start: bool | None, cut_end: bool | None, before: str = ""
    ) -> list[Span]:
        """The spans that hold a secret, or a part of one at either end. They may overlap.

        ``cut_start`` and ``cut_end`` are explained at ``secrets.CutEnds``.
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

    def _part_at_start(self, text: str) -> int:
        """How many characters at the start of the text could be the remainder of a cut secret.

        That is the longest start that ends a form, or the whole text if it lies inside one.
        """
        longest = 0
        # ``joining[n]`` holds the cursors that start once ``n`` characters have been read.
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

        The answer depends on where the state's fallback goes on the same character, and that
        transition may be missing too. So we follow the fallbacks until one has the transition, and
        fill in the others on the way back.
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
        # Here ``target`` is where the fallback of ``source`` goes. If none of the cursors of
        # ``source`` matches the character, then ``source`` goes there too.
        #
        # Another thread may call ``forget`` at any point. So we look each entry up only once and
        # keep it in ``target``: reading it back from a dictionary could fail. A new state is
        # complete before it is stored where other threads can find it.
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
        # A thread in ``add_transition`` may still store a state in the old dictionary. We loop over
        # a copy, or that would raise "dictionary changed size during iteration". A scan that is in
        # one of these states carries on, since only the transitions are cleared.
        states, self._states = self._states, {}
        for state in [self._start, *states.copy().values()]:
            state.clear()


def _is_worth_masking(length: int, cut: bool) -> bool:
    """Whether to mask ``length`` characters at an end of a text that match part of a secret.

    Where the text is known to be cut, any match is masked. Otherwise a short one is probably
    chance.
    """
    return length >= (1 if cut else SHORTEST_PART)


class _Budget:
    """Limits the memory that all matchers together use for their states and transitions.

    Every thread that adds a transition calls ``charge``, without a lock. A race can lose a charge,
    or make two threads both clear the matchers. Either only changes when the caches are emptied,
    and never what a scan finds.
    """

    def __init__(self) -> None:
        self._used = 0
        self._matchers: set[Matcher] = set()

    def charge(self, matcher: Matcher, size: int) -> None:
        """Count ``size`` more bytes, and have every matcher forget if that passes the budget."""
        if matcher not in self._matchers:
            self._matchers.add(matcher)
            # Our reference keeps the matcher alive, so its own size is charged too. The charge is
            # capped, or a huge matcher would use up the budget with each transition.
            size += min(matcher.size, _BUDGET_BYTES // 4)
        self._used += size
        if self._used > _BUDGET_BYTES:
            matchers, self._matchers, self._used = self._matchers, set(), 0
            # Another thread may still add to the old set, so we loop over a copy. A matcher that we
            # miss joins the new set with its next transition.
            for each in matchers.copy():
                each.forget()


_budget = _Budget()

matcher_for = lru_cache(64)(Matcher)
