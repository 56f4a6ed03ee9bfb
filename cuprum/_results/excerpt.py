"""Turns output into a text of bounded length, for a person or a model.

Output can lose its middle twice: the capture may have dropped bytes, and what it kept may still be
over the limit. A note stands in for what is missing, and cuts fall at line breaks where they can.
Secrets are masked before we shorten the text, since half a secret cannot be recognised afterwards.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from cuprum._command.masking import mask, mask_first_line, mask_last_line, secrets_in
from cuprum._results.decoding import new_decoder
from cuprum._results.terminal_text import as_displayed

_MARGIN_FOR_ESCAPES = 100


class KeptOutput(NamedTuple):
    """What a result holds of one pipe: ``dropped`` bytes are missing at ``gap`` in ``data``."""

    data: bytes
    gap: int
    dropped: int


def excerpt(
    pipes: Sequence[KeptOutput],
    limit: int,
    encoding: str,
    secrets: Collection[str],
    clean: Callable[[str], str] = as_displayed,
) -> str:
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"limit must be an int, not {type(limit).__name__}")
    if limit < 0:
        raise ValueError(f"limit must be at least 0, not {limit}")

    codec = (encoding, "replace")

    def readable(text: str) -> str:
        # Cleaning can break a secret up, and can also join one that had a colour code inside.
        cleaned = clean(masked := mask(text, secrets, codec))
        return cleaned if cleaned == masked else mask(cleaned, secrets, codec)

    # The output is texts[0], then gaps[0] bytes that are missing, then texts[1], and so on.
    texts, gaps = [""], []
    for pipe in pipes:
        if pipe.data and texts[-1] and not texts[-1].endswith("\n"):
            texts[-1] += "\n"
        if not pipe.dropped:
            texts[-1] += readable(pipe.data.decode(encoding, "replace"))
            continue
        head, tail, missing = _around_the_gap(pipe, encoding)
        if secrets:
            head = mask_last_line(head, secrets, codec, cut=True)
            tail = mask_first_line(tail, secrets, codec)
        # A secret that has a colour code inside is recognised only when it is whole. So a line
        # that the gap went through has to go, or enough of it if it is long.
        margin = max(map(len, secrets)) + _MARGIN_FOR_ESCAPES if secrets else 0
        end, start = _end_of_whole_lines(head, margin), _start_of_whole_lines(tail, margin)
        gaps.append(missing + _size(head[end:] + tail[:start], encoding))
        texts[-1:] = texts[-1] + readable(head[:end]), readable(tail[start:])
    return _shortened(texts, gaps, limit, encoding)


def secrets_shown(pipes: Sequence[KeptOutput], encoding: str, secrets: Collection[str]) -> set[str]:
    """The secrets that occur in the output, either as it was written or as it is displayed."""
    found: set[str] = set()
    for pipe in pipes if secrets else ():
        if pipe.dropped:
            texts = _around_the_gap(pipe, encoding)[:2]
        else:
            texts = pipe.data.decode(encoding, "replace"), ""
        for text in {*texts, *map(as_displayed, texts)}:
            found |= secrets_in(text, secrets, (encoding, "replace"))
    return found


def _around_the_gap(pipe: KeptOutput, encoding: str) -> tuple[str, str, int]:
    """The whole characters before and after the gap, and how many bytes lie between them."""
    decoder = new_decoder(encoding, "replace")
    head = decoder.decode(pipe.data[: pipe.gap])
    half_a_character, flags = decoder.getstate()
    decoder.setstate((b"", flags))
    misaligned = -(pipe.gap + pipe.dropped) % _size("a", encoding)
    after = decoder.decode(pipe.data[pipe.gap + misaligned :], final=True)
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
    notes = [*map(omission_note, gaps), ""]
    if sum(map(len, texts + notes)) <= limit:
        return "".join([text + note for text, note in zip(texts, notes, strict=True)])
    total = sum(gaps) + sum(_size(text, encoding) for text in texts)
    if (available := limit - len(omission_note(total))) < 0:
        return "..."[:limit]
    first, last = texts[0], texts[-1]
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
