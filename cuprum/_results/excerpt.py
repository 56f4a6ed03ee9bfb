"""Output as a bounded text for a person or a model."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from cuprum._command.secrets import mask
from cuprum._results.decoding import new_decoder
from cuprum._results.terminal_text import as_displayed

_ROOM_FOR_ESCAPES = 100


class Kept(NamedTuple):
    """What a result holds of one pipe: ``dropped`` bytes are missing at ``gap`` in ``data``."""

    data: bytes
    gap: int
    dropped: int


def excerpt(
    pipes: Sequence[Kept],
    limit: int,
    encoding: str,
    secrets: Collection[str],
    clean: Callable[[str], str] = as_displayed,
) -> str:
    if isinstance(limit, bool) or not isinstance(limit, int):
        raise TypeError(f"limit must be an int, not {type(limit).__name__}")
    if limit < 0:
        raise ValueError(f"limit must be at least 0, not {limit}")

    def readable(text: str) -> str:
        # Cleaning can break a secret up, and can also join one that had a colour code inside.
        cleaned = clean(masked := mask(text, secrets, (encoding, "replace")))
        return cleaned if cleaned == masked else mask(cleaned, secrets)

    # The output is texts[0], then gaps[0] bytes that are missing, then texts[1], and so on.
    texts, gaps = [""], []
    for pipe in pipes:
        if pipe.data and texts[-1] and not texts[-1].endswith("\n"):
            texts[-1] += "\n"
        if not pipe.dropped:
            texts[-1] += readable(pipe.data.decode(encoding, "replace"))
            continue
        head, tail, missing = _around_the_gap(pipe, encoding)
        head, tail, hidden = _without_broken_secrets(head, tail, secrets)
        gaps.append(missing + _size(hidden, encoding))
        texts[-1:] = texts[-1] + readable(head), readable(tail)
    return _shortened(texts, gaps, limit, encoding)


def _around_the_gap(pipe: Kept, encoding: str) -> tuple[str, str, int]:
    """The whole characters before and after it, and how many bytes lie between those."""
    decoder = new_decoder(encoding, "replace")
    head = decoder.decode(pipe.data[: pipe.gap])
    half_a_character, flags = decoder.getstate()
    decoder.setstate((b"", flags))
    out_of_step = -(pipe.gap + pipe.dropped) % _size("a", encoding)
    rest = decoder.decode(pipe.data[pipe.gap + out_of_step :], final=True)
    tail = rest[:3].lstrip("\ufffd") + rest[3:]
    broken = len(half_a_character) + out_of_step + (len(rest) - len(tail)) * _size("a", encoding)
    return head, tail, pipe.dropped + broken


def _without_broken_secrets(head: str, tail: str, secrets: Collection[str]) -> tuple[str, str, str]:
    """Half a secret cannot be recognised, so the lines that the gap went through have to go, or
    enough of them if they are long. The third text is what went."""
    if not secrets:
        return head, tail, ""
    margin = max(map(len, secrets)) + _ROOM_FOR_ESCAPES
    head, tail = mask(head, secrets), mask(tail, secrets)
    end = max(head.rfind("\n") + 1, len(head) - margin)
    start = len(tail[:margin].partition("\n")[0])
    return head[:end], tail[start:], head[end:] + tail[:start]


def _shortened(texts: list[str], gaps: list[int], limit: int, encoding: str) -> str:
    notes = [*map(omission_note, gaps), ""]
    if sum(map(len, texts + notes)) <= limit:
        return "".join([text + note for text, note in zip(texts, notes, strict=True)])
    total = sum(gaps) + sum(_size(text, encoding) for text in texts)
    if (room := limit - len(omission_note(total))) < 0:
        return "..."[:limit]
    first, last = texts[0], texts[-1]
    head = first[: max(room // 2, room - len(last))]
    tail = last[max(len(last) - (room - len(head)), 0) :]
    return head + omission_note(total - _size(head + tail, encoding)) + tail


def omission_note(size: int) -> str:
    """What stands in a text for ``size`` bytes that are left out of it."""
    return f"\n[... {size} bytes omitted ...]\n"


def _size(text: str, encoding: str) -> int:
    """In bytes, without the byte-order mark that some encodings would add."""
    return len(text.encode(encoding, "replace")) - len("".encode(encoding))
