"""Hides secrets in text, in a piece of output, and in a stream that arrives bit by bit.

Each finds the spans that hold some form of a secret, and puts one mask in place of each run of
spans that overlap or touch. Other threads may add to a collection of secrets, so it is copied.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import AnyStr, TypeAlias

from cuprum._command.quoting import Codec, byte_forms, text_forms, without_mark

MASK = "***"

_TELLING_LENGTH = 6
"""At an end of output that is not known to be cut, a shorter part of a secret passes for chance."""

_Span: TypeAlias = tuple[int, int]


def mask(text: str, secrets: Collection[str], codec: Codec = ("utf-8", "replace")) -> str:
    """``codec`` is that with which any output in the text was decoded."""
    if not secrets:
        return text
    return _replaced(text, _whole_forms(text, _text_forms(secrets, codec)), MASK)


def mask_last_line(text: str, secrets: Collection[str], codec: Codec, cut: bool) -> str:
    """It has no ending, so it may stop part of the way through a secret."""
    forms = _text_forms(secrets, codec)
    return _replaced(text, [*_whole_forms(text, forms), *_part_at_end(text, forms, cut)], MASK)


def mask_output(
    data: bytes, secrets: Collection[str], encoding: str, *, cut_start: bool, cut_end: bool
) -> str:
    """Decode a few kilobytes of output for a message, hiding also a part of a secret at an end.

    The bytes are searched as well as the text, since a cut or a wrong encoding can split a
    character, and garble its neighbours.
    """

    def characters_in(count: int) -> int:
        return len(data[:count].decode(encoding, "replace"))

    text = data.decode(encoding, "replace")
    spans = _forms_and_parts(text, _text_forms(secrets, (encoding, "replace")), cut_start, cut_end)
    for start, end in _forms_and_parts(data, _byte_forms(secrets, encoding), cut_start, cut_end):
        spans.append((characters_in(start), characters_in(end)))
    return _replaced(text, spans, MASK)


class StreamMasker:
    """Masks one stream of bytes, however it is split into reads. For one thread at a time.

    It holds back only an ending that could still become a secret. A secret that is added to
    ``secrets`` counts from the next call on.
    """

    def __init__(self, secrets: Collection[str], encoding: str = "utf-8") -> None:
        self._secrets = secrets
        self._encoding = encoding
        self._mask = without_mark(MASK, encoding)
        self._known = 0
        self._forms: frozenset[bytes] = frozenset()
        self._held = b""
        self._masked_until: int | None = None
        """If the last thing given out was a mask: how many of the held bytes it stands for."""

    def feed(self, data: bytes) -> bytes:
        """What can be passed on now."""
        data, forms = self._held + data, self._current_forms()
        undecided = max((_overlap(data, form[:-1]) for form in forms), default=0)
        return self._release(data, len(data) - undecided, _whole_forms(data, forms))

    def flush(self, *, cut: bool = False) -> bytes:
        """The rest, at the end of the stream. ``cut`` says that its writer did not finish."""
        data, forms = self._held, self._current_forms()
        part = _part_at_end(data, forms, cut)
        rest = self._release(data, len(data), [*_whole_forms(data, forms), *part])
        self._masked_until = None
        return rest

    def _current_forms(self) -> frozenset[bytes]:
        if (count := len(self._secrets)) != self._known:
            self._forms = _byte_forms(self._secrets, self._encoding)
            self._known = count
        return self._forms

    def _release(self, data: bytes, count: int, found: Iterable[_Span]) -> bytes:
        """Give out ``count`` bytes. A span that starts among the rest will be found again."""
        continued = [] if self._masked_until is None else [(0, self._masked_until)]
        spans = _merged([*continued, *(span for span in found if span[0] < count)])
        released = _replaced(data[:count], spans, self._mask)
        self._held = data[count:]
        self._masked_until = spans[-1][1] - count if spans and spans[-1][1] >= count else None
        return released[len(self._mask) :] if continued else released


def _text_forms(secrets: Collection[str], codec: Codec) -> frozenset[str]:
    return frozenset().union(*(text_forms(secret, codec) for secret in frozenset(secrets)))


def _byte_forms(secrets: Collection[str], encoding: str) -> frozenset[bytes]:
    return frozenset().union(*(byte_forms(secret, encoding) for secret in frozenset(secrets)))


def _forms_and_parts(
    text: AnyStr, forms: Collection[AnyStr], cut_start: bool, cut_end: bool
) -> list[_Span]:
    spans: list[_Span] = [
        *_part_at_start(text, forms, cut_start),
        *_part_at_end(text, forms, cut_end),
    ]
    return _merged([*spans, *_whole_forms(text, forms)])


def _whole_forms(text: AnyStr, forms: Iterable[AnyStr]) -> Iterator[_Span]:
    for form in forms:
        start = -1
        while (start := text.find(form, start + 1)) >= 0:
            yield start, start + len(form)


def _part_at_end(text: AnyStr, forms: Iterable[AnyStr], cut: bool) -> list[_Span]:
    length = max((_overlap(text, form) for form in forms), default=0)
    return [(len(text) - length, len(text))] if _is_telling(length, cut) else []


def _part_at_start(text: AnyStr, forms: Iterable[AnyStr], cut: bool) -> list[_Span]:
    """All of the text may come from the middle of a secret."""
    lengths = (len(text) if text in form else _overlap(form, text) for form in forms)
    length = max(lengths, default=0)
    return [(0, length)] if _is_telling(length, cut) else []


def _is_telling(length: int, cut: bool) -> bool:
    return length >= (1 if cut else _TELLING_LENGTH)


def _overlap(left: AnyStr, right: AnyStr) -> int:
    """The length of the longest end of ``left`` with which ``right`` begins."""
    start = max(len(left) - len(right), 0)
    while (start := left.find(right[:1], start)) >= 0 and not right.startswith(left[start:]):
        start += 1
    return 0 if start < 0 else len(left) - start


def _merged(spans: Iterable[_Span]) -> list[_Span]:
    merged: list[_Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _replaced(text: AnyStr, spans: Iterable[_Span], replacement: AnyStr) -> AnyStr:
    shown: list[AnyStr] = []
    shown_from = 0
    for start, end in _merged(spans):
        shown.append(text[shown_from:start])
        shown_from = end
    shown.append(text[shown_from:])
    return replacement.join(shown)
