"""Checks what is handed to a child: arguments, environment and working directory."""

import os
import sys
from collections.abc import Mapping
from typing import TypeAlias

from cuprum._command.secrets import Secret, reveal

PathArg: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Arg: TypeAlias = PathArg | int | float | Secret
Env: TypeAlias = Mapping[str, Arg | None]
Word: TypeAlias = str | Secret
Overlay: TypeAlias = tuple[tuple[str, Word | None], ...]


def word(what: str, value: object) -> Word:
    if isinstance(value, Secret):
        _check_text(what, reveal(value))
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        return int.__repr__(value)  # Not an IntEnum's name.
    if isinstance(value, float):
        return float.__repr__(value)
    if isinstance(value, list | tuple):
        raise TypeError(f"{what} is a {type(value).__name__}; unpack it with *")
    return path(what, value, "str, bytes, a path, int or float")


def path(what: str, value: object, expected: str = "a path") -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        given = "None" if value is None else type(value).__name__
        raise TypeError(f"{what} must be {expected}, not {given}")
    text = str.__str__(os.fsdecode(value))  # Not a str enum's name.
    _check_text(what, text)
    return text


def _check_text(what: str, text: str) -> None:
    if "\0" in text:
        raise ValueError(f"{what} contains a NUL character, which no program can receive")
    if not text.isascii():
        try:
            os.fsencode(text)
        except UnicodeEncodeError as error:
            raise ValueError(f"{what} cannot be encoded as {error.encoding}") from None


def directory(what: str, value: object) -> str | None:
    return None if value is None else path(what, value)


def absolute(name: str) -> str:
    """Unlike ``abspath``, this keeps ``link/..`` as the system would resolve it."""
    return name if os.path.isabs(name) else os.path.join(os.getcwd(), name)


def overlay(what: str, env: object) -> Overlay:
    if env is None:
        return ()
    if not isinstance(env, Mapping):
        raise TypeError(f"{what} must be a mapping, not {type(env).__name__}")
    entries: dict[str, Word | None] = {}
    for key, value in env.items():
        name = path(f"a name in {what}", key, "str")
        if not name or "=" in name:
            raise ValueError(
                f"{name.partition('=')[0]!r} in {what}: a name cannot be empty or hold '='"
            )
        if sys.platform == "win32":
            name = name.upper()  # As os.environ has them.
        entries[name] = None if value is None else word(f"{what}[{name!r}]", value)
    return tuple(sorted(entries.items()))
