"""The ``Secret`` class, and the functions that mask secrets in text, arguments and streams.

A secret is a value that must reach the child and nobody else. To *mask* it is to show ``***`` in
its place. Each function here asks a matcher (``matcher.py``) for the *spans*, the ranges of the
text that hold a secret. Spans that overlap or touch are merged, and each is replaced by one mask.
Escaped and encoded copies of a secret count too, as ``secret_forms.py`` explains.

A run's secrets are a plain ``set``, which can grow while we mask: another thread adds to it when it
sends a ``Secret`` as input (``Settings.encoder``), and the scripts of a session share one set.
There is no lock. Nothing is ever removed from the set, a secret is added before the child can get
it, and each matcher is built from a frozen copy.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, AnyStr, NoReturn, TypeAlias

from cuprum._command.escape_sequences import COLOUR, ShownText
from cuprum._command.quoting import Codec, Span, encode_without_bom

if TYPE_CHECKING:
    from cuprum._command.matcher import Matcher

MASK = "***"

CutEnds: TypeAlias = tuple[bool | None, bool | None]
"""Says whether a text may have been cut in the middle of a secret, at its start and at its end.

A cut leaves only a part of the secret, which an ordinary search would miss. Each value is one of:

- True: the text was cut there, so mask even one character that matches a secret.
- False: the text may have been cut, so mask a match of at least ``SHORTEST_PART`` characters.
- None: the text was not cut, so mask only whole secrets.
"""

UNCUT: CutEnds = (None, None)

_REST_OF_A_COLOUR_CODE = r"\[?[0-9;]*[mK]"
"""Matches what is left of an escape sequence such as ``ESC[31m`` when its start was cut off."""
_MOST_HELD_WITH_ESCAPES = 4096
"""A stream holds back no more bytes than this for a secret that has escape sequences inside it."""
_EDGE = 512
"""Only this many characters at each end of a span can matter to another span that overlaps it."""


def mask(
    text: str, secrets: Collection[str], codec: Codec = ("utf-8", "replace"), cuts: CutEnds = UNCUT
) -> str:
    """Replace each secret with ``MASK``. ``codec`` is how any output in the text was decoded."""
    return with_masks(text, spans) if (spans := spans_in(text, secrets, codec, cuts)) else text


def mask_arguments(argv: Sequence[str], secrets: Collection[str]) -> tuple[str, ...]:
    """Mask a process's arguments, among which a shell may have split a secret into its words.

    This loops over ``secrets``, so pass a copy if another thread may add to them.
    """
    if not secrets:
        return tuple(argv)
    # The arguments are searched as one text, so that a secret is found across several of them.
    spans = spans_in(" ".join(argv), secrets, ("utf-8", "replace"))
    # A script may also put other arguments between the words, as in ``login -u $1 -p $2``. If all
    # the words of a secret are there, they give it away, however short they are.
    present = set(argv)
    scattered = {w for words in map(str.split, secrets) if present.issuperset(words) for w in words}

    masked, offset = [], 0
    for argument in argv:
        clipped = ((max(start - offset, 0), end - offset) for start, end in spans)
        inside = [(start, end) for start, end in clipped if start < min(end, len(argument))]
        masked.append(MASK if argument in scattered else with_masks(argument, inside))
        offset += len(argument) + 1
    return tuple(masked)


def spans_in(
    text: str, secrets: Collection[str], codec: Codec, cuts: CutEnds = UNCUT
) -> list[Span]:
    """Find the spans that hold a secret, or a part of one at a cut end. They may overlap."""
    return _spans(_matcher(secrets, codec), text, cuts) if secrets else []


def _spans(matcher: "Matcher", text: str, cuts: CutEnds, before: str = "") -> list[Span]:
    """Search the text both with and without its escape sequences, which may lie inside a secret."""
    spans = matcher.scan_excerpt(text, *cuts, before)
    rest = re.match(_REST_OF_A_COLOUR_CODE, text) if cuts[0] else None
    # A text that was cut may start in the middle of a colour code. We cannot be sure, so we search
    # both with and without the characters that look like the rest of one.
    for skip in {0, rest.end() if rest else 0}:
        if skip or "\x1b" in text:
            shown = ShownText(_hollowed(text, spans)[skip:])
            found = map(shown.written_span, matcher.scan_excerpt(shown.text, *cuts, before))
            spans += [(skip + start, skip + end) for start, end in found]
    return spans


def _hollowed(text: str, spans: Iterable[Span]) -> str:
    """The text with the middle of each long span blanked out, which is slow to search again."""
    middles = [(start + _EDGE, end - _EDGE) for start, end in spans if end - start > 2 * _EDGE]
    return replaced(text, middles, lambda middle: "\n" * len(middle))


def spans_in_bytes(
    data: bytes, secrets: Collection[str], codec: Codec, cuts: CutEnds
) -> list[Span]:
    """Find secrets in a few kilobytes of undecoded output, as spans of the decoded text.

    This is a second search, to add to :func:`spans_in`. A cut or a wrong encoding can split a
    character and garble its neighbours, and the secret can then be found only in the bytes. That
    cannot happen to plain ASCII, for which we return nothing.
    """
    if not secrets or data.decode(*codec) == data.decode("ascii", "surrogateescape"):
        return []
    spans = _matcher(secrets, codec, binary=True).scan_excerpt(data.decode("latin-1"), *cuts)
    return [(len(data[:a].decode(*codec)), len(data[:b].decode(*codec))) for a, b in _merged(spans)]


def secrets_in(text: str, secrets: Collection[str], codec: Codec) -> set[str]:
    """The secrets for which :func:`mask` would hide some of the text."""
    # A matcher does not say which secret it has found. Most texts hold few, so we halve the set.
    if not spans_in(text, secrets, codec):
        return set()
    if len(ordered := sorted(secrets)) == 1:
        return {*secrets}
    return secrets_in(text, ordered[::2], codec) | secrets_in(text, ordered[1::2], codec)


class StreamMasker:
    """Masks one stream of bytes, however it is split into reads. For one thread at a time.

    A secret may begin in one read and end in the next. So if a read ends with what could be the
    start of a secret, those bytes are held back until later bytes decide the matter.

    Other threads may add to ``secrets``. A new secret is masked from the next call on.
    """

    def __init__(self, secrets: Collection[str], encoding: str = "utf-8") -> None:
        self._secrets = secrets
        self._encoding = encoding
        self._mask = encode_without_bom(MASK, encoding)
        self._secret_count = 0
        self._matcher: Matcher | None = None
        self._before = ""
        """The last few bytes that were passed on, unmasked and as Latin-1. The matcher needs them
        to tell whether a line break follows a full line of Base64."""
        self._held = b""
        """The bytes that are held back, since they could be the start of a secret."""
        self._masked_until: int | None = None
        """If the output so far ends with a mask, how many of the held bytes that mask already
        covers. Otherwise None."""

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes, and return all that is now safe to pass on, masked."""
        if (matcher := self._current_matcher()) is None:
            return data
        data = self._held + data
        text = data.decode("latin-1")
        spans, undecided = matcher.scan(text, self._before)
        count = len(data) - undecided
        if "\x1b" in text:
            shown = ShownText(_hollowed(text, spans))
            found, undecided = matcher.scan(shown.text, self._before)
            spans += map(shown.written_span, found)
            start = shown.written_at(len(shown.text) - undecided)
            count = min(count, start) if len(data) - start <= _MOST_HELD_WITH_ESCAPES else count
        self._before = (self._before + text[:count])[-matcher.LOOK_BEHIND :]
        return self._release(data, count, spans)

    def flush(self, *, cut: bool = False) -> bytes:
        """Return what was held back, at the end of the stream.

        ``cut`` says that the writer did not finish, so even a short start of a secret is masked.
        """
        if (matcher := self._current_matcher()) is None:
            return b""
        spans = _spans(matcher, self._held.decode("latin-1"), (None, cut), self._before)
        released = self._release(self._held, len(self._held), spans)
        self._before, self._masked_until = "", None
        return released

    def peek(self) -> bytes:
        """What :meth:`flush` would return now, without ending the stream."""
        return copy(self).flush()

    def _current_matcher(self) -> "Matcher | None":
        """The matcher for the secrets as they are now, or None if there are none."""
        # The set only grows, so its size tells whether it has changed. We read the size before
        # ``_matcher`` copies the set. If another thread adds a secret in between, the next call
        # sees a new size and fetches a matcher again. In the other order, we could record a size
        # that counts a secret which the matcher lacks, and would leave that secret unmasked.
        if (count := len(self._secrets)) != self._secret_count:
            self._matcher = _matcher(self._secrets, (self._encoding, "replace"), binary=True)
            self._secret_count = count
        return self._matcher

    def _release(self, data: bytes, count: int, found: Iterable[Span]) -> bytes:
        """Mask and return the first ``count`` bytes, and hold back the others.

        A span that starts among the held bytes is ignored, since the next scan finds it again. A
        secret that straddles two calls gets only one mask.
        """
        continued = [] if self._masked_until is None else [(0, self._masked_until)]
        spans = _merged([*continued, *(span for span in found if span[0] < count)])
        released = replaced(data[:count], spans, self._mask_with_colours)
        self._held = data[count:]
        self._masked_until = spans[-1][1] - count if spans and spans[-1][1] >= count else None
        # If the first span continues the last call's mask, that mask has been sent already.
        return released[len(self._mask) :] if continued else released

    def _mask_with_colours(self, secret: bytes) -> bytes:
        """A colour code inside a secret may end a colour that began before it, so it is kept."""
        return self._mask + b"".join(re.findall(COLOUR.encode(), secret))


def _matcher(secrets: Collection[str], codec: Codec, binary: bool = False) -> "Matcher":
    # A program that has no secrets does not pay for importing the matcher and its tables.
    import cuprum._command.matcher as matcher

    # The frozen copy is the cache's key, and cannot change while the matcher is being built.
    return matcher.matcher_for(frozenset(secrets), codec, binary)


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans, and join those that overlap or touch."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def replaced(text: AnyStr, spans: Iterable[Span], replace: Callable[[AnyStr], AnyStr]) -> AnyStr:
    """The text with each span replaced. Spans that overlap or touch share one replacement."""
    shown: list[AnyStr] = []
    shown_from = 0
    for start, end in _merged(spans):
        shown += text[shown_from:start], replace(text[start:end])
        shown_from = end
    shown.append(text[shown_from:])
    return text[:0].join(shown)


def with_masks(text: str, spans: Iterable[Span]) -> str:
    return replaced(text, spans, lambda _: MASK)


class Secret:
    """A password or token, for use as an argument or as the value of an environment variable.

    cuprum *masks* a secret, which means that it shows ``***`` in its place, in messages, reprs,
    logs and spans. The command gets the real value, and the output in a :class:`Result` is not
    changed.

    You can add text to a secret, as in ``"--token=" + secret``. That gives a new ``Secret`` in
    which only the secret part is masked. Formatting a secret, as an f-string does, raises
    ``TypeError``.
    """

    # This is not a dataclass, because ``dataclasses.asdict`` of a command would take it apart.
    __slots__ = ("__weakref__", "_parts")

    _parts: tuple[str, ...]
    """Plain and secret text in turn, so the secret parts are at the odd indexes. The first and the
    last part are plain, and may be empty."""

    def __init__(self, value: str | bytes) -> None:
        if not isinstance(value, str | bytes):
            raise TypeError(f"a Secret holds str or bytes, not {type(value).__name__}")
        object.__setattr__(self, "_parts", ("", os.fsdecode(value), ""))

    def __add__(self, other: "str | bytes | Secret") -> "Secret":
        if not isinstance(other, str | bytes | Secret):
            return NotImplemented
        return _joined(self, other)

    def __radd__(self, other: str | bytes) -> "Secret":
        if not isinstance(other, str | bytes):
            return NotImplemented
        return _joined(other, self)

    def __eq__(self, other: object) -> bool:
        return self._parts == other._parts if isinstance(other, Secret) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._parts)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError("a Secret is immutable")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[object, ...]:
        return _from_parts, (self._parts,)

    def __format__(self, spec: str) -> NoReturn:
        # An f-string gives a plain ``str``. If that held stars, the child would get the stars. If
        # it held the value, nothing would know to mask it.
        raise TypeError(
            'a Secret cannot be formatted; join it with +, as in "--token=" + secret, '
            "or write {secret!s} to show stars"
        )

    def __repr__(self) -> str:
        return f"Secret({repr(str(self))[1:-1]})"

    def __str__(self) -> str:
        # The plain parts are masked too, in case one holds a copy of a secret part.
        return MASK.join([plain and mask(plain, self._parts[1::2]) for plain in self._parts[::2]])


def _joined(*words: str | bytes | Secret) -> Secret:
    """Concatenate two words. The plain parts that meet are merged, so the parts still alternate."""
    left, right = (w._parts if isinstance(w, Secret) else (os.fsdecode(w),) for w in words)
    return _from_parts((*left[:-1], left[-1] + right[0], *right[1:]))


def _from_parts(parts: tuple[str, ...]) -> Secret:
    secret = object.__new__(Secret)
    object.__setattr__(secret, "_parts", parts)
    return secret


def reveal(word: str | Secret) -> str:
    """The unmasked text of an argument, as the child gets it."""
    return word if isinstance(word, str) else "".join(word._parts)


def secrets_among(words: Iterable[object]) -> frozenset[str]:
    """The secret parts of every ``Secret`` among the words, without any plain text."""
    return frozenset([part for w in words if isinstance(w, Secret) for part in w._parts[1::2]])
