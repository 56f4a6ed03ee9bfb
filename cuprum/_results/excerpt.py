"""Turns output into a text of bounded length, for a person or a model.

Output can lose its middle twice. First, the capture may have dropped bytes, which leaves a *gap*
between the *head* and the *tail* that it kept. Second, what it kept may still be over the limit. A
note stands in for what is missing, and cuts fall at line breaks where they can.

Only the two ends of a long output can be shown, so we treat its middle as a gap and never read it.

Secrets are masked before we shorten the text, since half a secret cannot be recognised afterwards.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from cuprum._command.escape_sequences import without_escapes
from cuprum._command.quoting import Codec, Span
from cuprum._command.secrets import UNCUT, CutEnds, mask, secrets_in, spans_in, with_masks
from cuprum._results.text import as_displayed, new_decoder

_FIRST_WINDOW = 16_384
"""How many bytes at each end of a long output are tried first, on top of four for each character
that is asked for."""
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

    # The output is texts[0], then gaps[0] bytes that are missing, then texts[1], and so on.
    texts, gaps = [""], []
    for pipe in pipes:
        if pipe.data and texts[-1] and not texts[-1].endswith("\n"):
            texts[-1] += "\n"
        head, missing, tail = _readable_ends(pipe, limit, encoding, secrets)
        texts[-1] += head
        if missing:
            gaps.append(missing)
            texts.append(tail)
    return _shortened(texts, gaps, limit, encoding)


def _readable_ends(
    pipe: KeptOutput, limit: int, encoding: str, secrets: Collection[str]
) -> tuple[str, int, str]:
    """The readable start of the output, the number of bytes left out, and the readable end.

    We read a window at each end, and widen it until it gives more text than could be shown. That
    takes several tries only if most of the output is redrawn, as a progress bar is.
    """
    data, gap, dropped = pipe
    window = _FIRST_WINDOW + 4 * limit
    while dropped or len(data) > 4 * window:
        end, start = window, len(data) - window
        if dropped:
            end, start = min(end, gap), max(start, gap)
        ends = KeptOutput(data[:end] + data[start:], end, dropped + start - end)
        head, missing, tail = _readable_around_the_gap(ends, encoding, secrets)
        # Near a cut, redrawn lines may come out wrong, so we ask for twice what can be shown.
        sides = ((head, end), (tail, start))
        if all(len(text) > 2 * limit or (dropped and cut == gap) for text, cut in sides):
            return head, missing, tail
        window *= 8
    return readable(data.decode(encoding, "replace"), secrets, (encoding, "replace")), 0, ""


def _readable_around_the_gap(
    pipe: KeptOutput, encoding: str, secrets: Collection[str]
) -> tuple[str, int, str]:
    codec = (encoding, "replace")
    head, tail, missing = _around_the_gap(pipe, encoding)
    head, tail = mask(head, secrets, codec, (None, True)), mask(tail, secrets, codec, (True, None))
    # A secret that is drawn with cursor movements is recognised only when it is whole. So we drop
    # what is left of the line that the gap went through. If that line is long, we drop only
    # ``margin`` characters of it, which is enough to hold any of the secrets.
    margin = max(map(len, secrets)) + _MARGIN_FOR_ESCAPES if secrets else 0
    end, start = _end_of_whole_lines(head, margin), _start_of_whole_lines(tail, margin)
    missing += _size(head[end:] + tail[:start], encoding)
    return readable(head[:end], secrets, codec), missing, readable(tail[start:], secrets, codec)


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
    masked = with_masks(text, [*found, *spans_in(text, secrets, codec, cuts)])
    shown = as_displayed(masked)
    was_redrawn = secrets and shown != without_escapes(masked)
    return mask(shown, secrets, codec, cuts) if was_redrawn else shown


def secrets_shown(pipes: Sequence[KeptOutput], encoding: str, secrets: Collection[str]) -> set[str]:
    """The secrets that occur in the output, either as it was written or as it is displayed."""
    found, codec = set[str](), (encoding, "replace")
    for pipe in pipes if secrets else ():
        texts = _around_the_gap(pipe, encoding)[:2] if pipe.dropped else [pipe.data.decode(*codec)]
        for text in {*texts, *map(as_displayed, texts)}:
            found |= secrets_in(text, secrets, codec)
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
