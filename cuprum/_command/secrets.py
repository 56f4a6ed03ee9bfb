"""Values that must reach the child and nobody else."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

MASK = "***"


@dataclass(frozen=True, repr=False)
class Secret:
    """An argument or environment value that is masked in messages, reprs, logs and spans.

    The child gets it as it is, and the output in a :class:`Result` stays exact.
    """

    _value: str

    def __init__(self, value: str | bytes) -> None:
        if not isinstance(value, str | bytes):
            raise TypeError(f"a Secret holds str or bytes, not {type(value).__name__}")
        object.__setattr__(self, "_value", os.fsdecode(value))

    def __repr__(self) -> str:
        return f"Secret({MASK})"

    def __str__(self) -> str:
        return MASK


def reveal(word: str | Secret) -> str:
    return word if isinstance(word, str) else word._value


def secrets_among(words: Iterable[object]) -> frozenset[str]:
    return frozenset([word._value for word in words if isinstance(word, Secret)])


def mask(text: str, secrets: Collection[str]) -> str:
    """Also hides each line of a secret by itself, as programs trim and re-wrap what they echo."""
    if not secrets:
        return text
    # The last form is how a secret that is not UTF-8 comes back from the child.
    forms = {os.fsencode(secret).decode(errors="replace") for secret in secrets}.union(secrets)
    forms |= {line.strip() for form in forms for line in form.splitlines()}
    hidden = sorted(
        found.span(1)
        for form in forms - {""}
        for found in re.finditer(f"(?=({re.escape(form)}))", text)
    )
    pieces: list[str] = []
    shown_from = 0
    for start, end in hidden:
        if start > shown_from or not pieces:
            pieces += [text[shown_from:start], MASK]
        shown_from = max(shown_from, end)
    return "".join(pieces) + text[shown_from:]
