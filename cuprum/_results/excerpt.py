"""Turns output into a text of bounded length, for a person or a model.

Output can lose its middle twice. First, the capture may have dropped bytes, which leaves a *gap*
between the *head* and the *tail* that it kept. Second, what it kept may still be over the limit. A
note stands in for what is missing, and cuts fall at line breaks where they can.

Secrets are masked before we shorten the text, since half a secret cannot be recognised afterwards.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cuprum._command.quoting import Codec
from cuprum._command.secrets import MASK, UNCUT, CutEnds, Span, replaced, secrets_in, spans_in
from cuprum._results.text import ShownText, as_displayed, new_decoder, without_escapes

_REST_OF_A_COLOUR_CODE = re.compile(r"\[?[0-9;]*[mK]")
"""Matches what is left of an escape sequence such as ``ESC[31m`` when its start was cut off."""
_MARGIN_FOR_ESCAPES = 100
"""How many characters of escape sequences we allow for inside a secret that a gap went through."""


class KeptOutput(NamedTuple):
    """What a result holds of one pipe's output.

    ``data`` is the head followed by the tail. ``gap`` is the offset in ``data`` at which they meet,
    and ``dropped`` is how many bytes are missing there.
    """

    data: bytes
    gap: int
    dropped: int


def excerpt(
    pipes: Sequence[KeptOutput], limit: int, encoding: str, secrets: Collection[str]
) -> str:
    """The output of the pipes, one after another, as at most ``limit`` readable characters."""
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"limit must be an int, not {type(limit).__name__}")
    if limit < 0:
        raise ValueError(f"limit must be at least 0, not {limit}")

    codec = (encoding, "replace")
    # The output is texts[0], then gaps[0] bytes that are missing, then texts[1], and so on.
    texts, gaps = [""], []
    for pipe in pipes:
        if pipe.data and texts[-1] and not texts[-1].endswith("\n"):
            texts[-1] += "\n"
        if not pipe.dropped:
            texts[-1] += readable(pipe.data.decode(*codec), secrets, codec)
            continue
        head, tail, missing = _around_the_gap(pipe, encoding)
        head = _masked(head, secrets, codec, (None, True))
        tail = _masked(tail, secrets, codec, (True, None))
        # A secret that is drawn with cursor movements is recognised only when it is whole. So we
        # drop what is left of the line that the gap went through. If that line is long, we drop
        # only ``margin`` characters of it, which is enough to hold any of the secrets.
        margin = max(map(len, secrets)) + _MARGIN_FOR_ESCAPES if secrets else 0
        end, start = _end_of_whole_lines(head, margin), _start_of_whole_lines(tail, margin)
        gaps.append(missing + _size(head[end:] + tail[:start], encoding))
        texts[-1] += readable(head[:end], secrets, codec)
        texts.append(readable(tail[start:], secrets, codec))
    return _shortened(texts, gaps, limit, encoding)


def readable(
    text: str,
    secrets: Collection[str],
    codec: Codec,
    cuts: CutEnds = UNCUT,
    found: Iterable[Span] = (),
) -> str:
    """Output as a terminal would show it, and masked. Excerpts and messages both quote this.

    ``found`` are spans of the text that are already known to hold secrets.
    """
    # Redrawing a line can break a secret up, and can also put one together. So we mask before it,
    # and again after it.
    shown = as_displayed(masked := _masked(text, secrets, codec, cuts, found))
    if not secrets or shown == without_escapes(masked):
        return shown
    return _masked(shown, secrets, codec, cuts)


def _masked(
    text: str, secrets: Collection[str], codec: Codec, cuts: CutEnds, found: Iterable[Span] = ()
) -> str:
    """Mask the text, also where a secret has escape sequences inside it.

    The text is searched with and without them before anything is replaced. Otherwise the mask for
    one word or piece of a secret would keep us from recognising the rest of it.
    """
    spans = [*found, *spans_in(text, secrets, codec, cuts)]
    rest = _REST_OF_A_COLOUR_CODE.match(text) if cuts[0] else None
    # A text that was cut may start in the middle of a colour code. We cannot be sure, so we search
    # both with and without the characters that look like the rest of one.
    for skip in {0, rest.end() if rest else 0} if secrets else ():
        if skip or "\x1b" in text:
            shown = ShownText(text[skip:])
            for start, end in spans_in(shown.text, secrets, codec, cuts):
                spans.append((skip + shown.written_at(start), skip + shown.written_at(end - 1) + 1))
    return replaced(text, spans, MASK)


def secrets_shown(pipes: Sequence[KeptOutput], encoding: str, secrets: Collection[str]) -> set[str]:
    """The secrets that occur in the output, either as it was written or as it is displayed."""
    found: set[str] = set()
    for pipe in pipes if secrets else ():
        if pipe.dropped:
            texts = _around_the_gap(pipe, encoding)[:2]
        else:
            texts = pipe.data.decode(encoding, "replace"), ""
        for text in {*texts, *map(without_escapes, texts), *map(as_displayed, texts)}:
            found |= secrets_in(text, secrets, (encoding, "replace"))
    return found


def _around_the_gap(pipe: KeptOutput, encoding: str) -> tuple[str, str, int]:
    """Decode the head and the tail, and count the bytes that are missing between them.

    The gap may have split a character at either end. Those broken bytes count as missing too.
    """
    decoder = new_decoder(encoding, "replace")
    head = decoder.decode(pipe.data[: pipe.gap])
    half_a_character, flags = decoder.getstate()
    # Drop the unfinished character, but keep the rest of the state, such as the byte order.
    decoder.setstate((b"", flags))
    # In UTF-16 and UTF-32, the tail has to start on a whole code unit.
    misaligned = -(pipe.gap + pipe.dropped) % _size("a", encoding)
    after = decoder.decode(pipe.data[pipe.gap + misaligned :], final=True)
    # The rest of a split character is at most three bytes, which decode as U+FFFD.
    tail = after[:3].lstrip("\ufffd") + after[3:]
    broken = len(half_a_character) + misaligned + (len(after) - len(tail)) * _size("a", encoding)
    return head, tail, pipe.dropped + broken


def _end_of_whole_lines(head: str, margin: int = 0) -> int:
    """Where to end a text so as to drop its broken last line.

    The line break is dropped too, since the note that follows starts with one. A line that is over
    half of the text is worth showing in part, so it loses only its last ``margin`` characters.
    """
    end = head.rfind("\n")
    if end >= 0 and len(head) - (end + 1) <= max(len(head) // 2, margin):
        return end
    return max(len(head) - margin, 0)


def _start_of_whole_lines(tail: str, margin: int = 0) -> int:
    """Where to start a text so as to drop its broken first line, by the same rule."""
    end = tail.find("\n")
    return end + 1 if 0 <= end <= max((len(tail) - 1) // 2, margin - 1) else margin


def _shortened(texts: list[str], gaps: list[int], limit: int, encoding: str) -> str:
    """Join the texts, with a note for each gap, in at most ``limit`` characters.

    If they do not fit, keep the start of the first text and the end of the last, with one note for
    everything in between.
    """
    notes = [*map(omission_note, gaps), ""]
    if sum(map(len, texts + notes)) <= limit:
        return "".join([text + note for text, note in zip(texts, notes, strict=True)])
    total = sum(gaps) + sum(_size(text, encoding) for text in texts)
    if (available := limit - len(omission_note(total))) < 0:
        return "..."[:limit]
    first, last = texts[0], texts[-1]
    # Each end gets half of the room, and also whatever the other end does not need.
    head = first[: max(available // 2, available - len(last))]
    tail = last[max(len(last) - (available - len(head)), 0) :]
    # Look one character past each cut. If that is a line break, no line was broken.
    if head != first:
        head = head[: _end_of_whole_lines(first[: len(head) + 1])]
    if tail != last:
        longer = last[-len(tail) - 1 :]
        tail = longer[max(_start_of_whole_lines(longer), 1) :]
    return head + omission_note(total - _size(head + tail, encoding)) + tail


def omission_note(size: int) -> str:
    """What stands in a text for ``size`` bytes that are left out of it."""
    return f"\n[... {size} bytes omitted ...]\n"


def _size(text: str, encoding: str) -> int:
    """The length of the text in bytes, without the byte-order mark that some encodings add."""
    return len(text.encode(encoding, "replace")) - len("".encode(encoding))
