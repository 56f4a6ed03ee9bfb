"""Secrets: values that must reach the child and nobody else, and the masking that hides them."""

import os
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from typing import TYPE_CHECKING, AnyStr, NoReturn, TypeAlias

from cuprum._command.quoting import Codec, encode_without_bom

# Hides secrets in text, in a piece of output, and in a stream that arrives bit by bit.
#
# Each function asks a matcher for the spans that hold a secret, and puts one mask in place of each
# run of spans that overlap or touch. Another thread may add to a run's secrets meanwhile, as when
# it sends one as input, so the matcher is built from a copy of the collection.
#
# What counts as a secret is built up in layers: ``secret_forms`` lists the texts that give one
# away, ``spellings`` lists the escapes of a character, ``vocabulary`` combines the two, and
# ``matcher`` searches for the result.

if TYPE_CHECKING:
    from cuprum._command.matcher import Matcher

MASK = "***"

Span: TypeAlias = tuple[int, int]

Cuts: TypeAlias = tuple[bool | None, bool | None]
"""How much of a secret is worth masking at the start of a text, and at its end. True means that the
text was cut there, so any part is. False means that it may be whole, so only a longer part is. None
means that no part is."""

WHOLE: Cuts = (None, None)


def mask(text: str, secrets: Collection[str], codec: Codec = ("utf-8", "replace")) -> str:
    """Replace each secret with ``MASK``. ``codec`` is how any output in the text was decoded."""
    spans = spans_in(text, secrets, codec)
    return replaced(text, spans, MASK) if spans else text


def mask_arguments(argv: Sequence[str], secrets: Collection[str]) -> tuple[str, ...]:
    """Mask a process's arguments, among which a shell may have split a secret into its words."""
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
        clipped = [
            (max(start - offset, 0), min(end - offset, len(argument))) for start, end in spans
        ]
        inside = [(start, end) for start, end in clipped if start < end]
        masked.append(MASK if argument in scattered else replaced(argument, inside, MASK))
        offset += len(argument) + 1
    return tuple(masked)


def spans_in(text: str, secrets: Collection[str], codec: Codec, cuts: Cuts = WHOLE) -> list[Span]:
    """Where the text holds a secret, or a part of one at an end. The spans may overlap."""
    return _matcher(secrets, codec).scan_excerpt(text, *cuts) if secrets else []


def spans_in_bytes(data: bytes, secrets: Collection[str], codec: Codec, cuts: Cuts) -> list[Span]:
    """The same for a few kilobytes of output, as spans of the text that it decodes to.

    A cut or a wrong encoding can split a character and garble its neighbours, and the secret can
    then be found only in the bytes. Plain ASCII needs no second search.
    """
    if not secrets or data.decode(*codec) == data.decode("ascii", "surrogateescape"):
        return []
    spans = _matcher(secrets, codec, binary=True).scan_excerpt(data.decode("latin-1"), *cuts)
    return [(len(data[:a].decode(*codec)), len(data[:b].decode(*codec))) for a, b in _merged(spans)]


def secrets_in(text: str, secrets: Collection[str], codec: Codec) -> set[str]:
    """The secrets for which :func:`mask` would hide some of the text."""
    return _matcher(secrets, codec).secrets_in(text) if secrets else set()


class StreamMasker:
    """Masks one stream of bytes, however it is split into reads. For one thread at a time.

    It holds back only an ending that could still become a secret. A secret that is added to
    ``secrets`` counts from the next call on.
    """

    def __init__(self, secrets: Collection[str], encoding: str = "utf-8") -> None:
        self._secrets = secrets
        self._encoding = encoding
        self._mask = encode_without_bom(MASK, encoding)
        self._secret_count = 0
        self._matcher: Matcher | None = None
        self._before = ""
        """The last of what has been released, unmasked. It tells a matcher how a line began."""
        self._held = b""
        self._masked_until: int | None = None
        """If the last thing given out was a mask: how many of the held bytes it stands for."""

    def feed(self, data: bytes) -> bytes:
        """Take the next bytes, and return all that is now safe to pass on, masked."""
        if (matcher := self._current_matcher()) is None:
            return data
        data = self._held + data
        text = data.decode("latin-1")
        spans, undecided = matcher.scan(text, self._before)
        count = len(data) - undecided
        self._before = (self._before + text[:count])[-matcher.LOOK_BEHIND :]
        return self._release(data, count, spans)

    def flush(self, *, cut: bool = False) -> bytes:
        """Return what was held back, at the end of the stream.

        ``cut`` says that the writer did not finish, so even a short start of a secret is masked.
        """
        if (matcher := self._current_matcher()) is None:
            return b""
        spans = matcher.scan_excerpt(self._held.decode("latin-1"), None, cut, self._before)
        released = self._release(self._held, len(self._held), spans)
        self._before, self._masked_until = "", None
        return released

    def peek(self) -> bytes:
        """What :meth:`flush` would return, though the stream goes on."""
        return copy(self).flush()

    def _current_matcher(self) -> "Matcher | None":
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
        released = replaced(data[:count], spans, self._mask)
        self._held = data[count:]
        self._masked_until = spans[-1][1] - count if spans and spans[-1][1] >= count else None
        return released[len(self._mask) :] if continued else released


def _matcher(secrets: Collection[str], codec: Codec, binary: bool = False) -> "Matcher":
    # A program that has no secrets does not pay for importing the matcher and its tables.
    import cuprum._command.matcher as matcher

    return matcher.matcher_for(frozenset(secrets), codec, binary)


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def replaced(text: AnyStr, spans: Iterable[Span], replacement: AnyStr) -> AnyStr:
    shown: list[AnyStr] = []
    shown_from = 0
    for start, end in _merged(spans):
        shown.append(text[shown_from:start])
        shown_from = end
    shown.append(text[shown_from:])
    return replacement.join(shown)


# Values that must reach the child and nobody else.


class Secret:
    """An argument or environment value that is masked in messages, reprs, logs and spans.

    The child gets it as it is, and the output in a :class:`Result` stays exact. Adding text, as in
    ``"--token=" + secret``, gives a ``Secret`` in which only the secret part is masked.
    Formatting one, as an f-string does, raises ``TypeError``.
    """

    # This is not a dataclass, because ``dataclasses.asdict`` of a command would take it apart.
    __slots__ = ("__weakref__", "_parts")

    _parts: tuple[str, ...]
    """Plain and secret text in turn. The first and the last are plain, and may be empty."""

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

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Secret is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Secret is immutable")

    def __reduce__(self) -> tuple[object, ...]:
        return _from_parts, (self._parts,)

    def __format__(self, spec: str) -> NoReturn:
        # Stars would reach the child in place of the value, and the value would not be masked.
        raise TypeError(
            'a Secret cannot be formatted; join it with +, as in "--token=" + secret, '
            "or write {secret!s} to show stars"
        )

    def __repr__(self) -> str:
        return f"Secret({repr(str(self))[1:-1]})"

    def __str__(self) -> str:
        return MASK.join([plain and mask(plain, self._parts[1::2]) for plain in self._parts[::2]])


def _joined(*words: str | bytes | Secret) -> Secret:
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
