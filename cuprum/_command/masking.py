"""Hides secrets in text, in a piece of output, and in a stream that arrives bit by bit.

Each asks a matcher for the spans that hold a secret, and puts one mask in place of each run of
spans that overlap or touch. Other threads may add to a collection of secrets, so it is copied.

What counts as a secret is built up in layers: ``secret_forms`` lists the texts that give one away,
``spellings`` lists the escapes of a character, ``vocabulary`` combines the two, and ``matcher``
searches for the result.
"""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, AnyStr, TypeAlias

from cuprum._command.quoting import Codec, encode_without_bom

if TYPE_CHECKING:
    from cuprum._command.matcher import Matcher

MASK = "***"

_Span: TypeAlias = tuple[int, int]


def mask(text: str, secrets: Collection[str], codec: Codec = ("utf-8", "replace")) -> str:
    """``codec`` is that with which any output in the text was decoded."""
    if not secrets:
        return text
    spans, _ = _matcher(secrets, codec).scan(text)
    return _replaced(text, spans, MASK) if spans else text


def mask_first_line(text: str, secrets: Collection[str], codec: Codec) -> str:
    """Its start was cut off, so it may begin part of the way through a secret."""
    if not secrets:
        return text
    return _replaced(text, _matcher(secrets, codec).scan_excerpt(text, True, None), MASK)


def mask_last_line(text: str, secrets: Collection[str], codec: Codec, cut: bool) -> str:
    """It has no ending, so it may stop part of the way through a secret."""
    if not secrets:
        return text
    return _replaced(text, _matcher(secrets, codec).scan_excerpt(text, None, cut), MASK)


def mask_output(
    data: bytes, secrets: Collection[str], encoding: str, *, cut_start: bool, cut_end: bool
) -> str:
    """Decode a few kilobytes of output for a message, hiding also a part of a secret at an end.

    The bytes are searched as well as the text, since a cut or a wrong encoding can split a
    character, and garble its neighbours.
    """

    def characters_in(count: int) -> int:
        return len(data[:count].decode(encoding, "replace"))

    text, codec = data.decode(encoding, "replace"), (encoding, "replace")
    if not secrets:
        return text
    spans = _matcher(secrets, codec).scan_excerpt(text, cut_start, cut_end)
    of_bytes = _matcher(secrets, codec, binary=True)
    for start, end in _merged(of_bytes.scan_excerpt(data.decode("latin-1"), cut_start, cut_end)):
        spans.append((characters_in(start), characters_in(end)))
    return _replaced(text, spans, MASK)


def secrets_in(text: str, secrets: Collection[str], codec: Codec) -> set[str]:
    """Those that :func:`mask` would hide some of the text for."""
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
        self._known = 0
        self._matcher: Matcher | None = None
        self._before = ""
        """The last of what has been released, unmasked. It tells a matcher how a line began."""
        self._held = b""
        self._masked_until: int | None = None
        """If the last thing given out was a mask: how many of the held bytes it stands for."""

    def feed(self, data: bytes) -> bytes:
        """What can be passed on now."""
        if (matcher := self._current_matcher()) is None:
            return data
        data = self._held + data
        text = data.decode("latin-1")
        spans, undecided = matcher.scan(text, self._before)
        count = len(data) - undecided
        self._before = (self._before + text[:count])[-matcher.LOOK_BEHIND :]
        return self._release(data, count, spans)

    def flush(self, *, cut: bool = False) -> bytes:
        """The rest, at the end of the stream. ``cut`` says that its writer did not finish."""
        if (matcher := self._current_matcher()) is None:
            return b""
        spans = matcher.scan_excerpt(self._held.decode("latin-1"), None, cut, self._before)
        rest = self._release(self._held, len(self._held), spans)
        self._before, self._masked_until = "", None
        return rest

    def _current_matcher(self) -> "Matcher | None":
        if (count := len(self._secrets)) != self._known:
            self._matcher = _matcher(self._secrets, (self._encoding, "replace"), binary=True)
            self._known = count
        return self._matcher

    def _release(self, data: bytes, count: int, found: Iterable[_Span]) -> bytes:
        """Give out ``count`` bytes. A span that starts among the rest will be found again."""
        continued = [] if self._masked_until is None else [(0, self._masked_until)]
        spans = _merged([*continued, *(span for span in found if span[0] < count)])
        released = _replaced(data[:count], spans, self._mask)
        self._held = data[count:]
        self._masked_until = spans[-1][1] - count if spans and spans[-1][1] >= count else None
        return released[len(self._mask) :] if continued else released


def _matcher(secrets: Collection[str], codec: Codec, binary: bool = False) -> "Matcher":
    # A program that has no secrets does not pay for importing the matcher and its tables.
    import cuprum._command.matcher as matcher

    return matcher.matcher_for(frozenset(secrets), codec, binary)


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
