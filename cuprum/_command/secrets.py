"""Values that must reach the child and nobody else."""

import os
from collections.abc import Iterable
from typing import NoReturn

from cuprum._command.masking import MASK, mask

__all__ = ["MASK", "Secret", "mask", "reveal", "secrets_among"]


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
