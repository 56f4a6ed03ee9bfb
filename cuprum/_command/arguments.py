"""Checks what is handed to a child: arguments, environment and working directory.

Each check is given ``what``, which names the value in an error message, and returns the value in
the form that we keep.
"""

import os
import sys
from collections.abc import Mapping
from typing import TypeAlias

from cuprum._command.secrets import Secret, reveal

PathArg: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Arg: TypeAlias = PathArg | int | float | Secret
Env: TypeAlias = Mapping[str, Arg | None]
Word: TypeAlias = str | Secret
"""One argument or environment value, once it has been checked and turned into text."""
Overlay: TypeAlias = tuple[tuple[str, Word | None], ...]
"""Changes to an environment, as pairs of a name and a value. A value of None unsets the
variable."""


class PathWord(str):
    """An argument that was given as a ``Path``, and so is known to name a file."""


def word(what: str, value: object) -> Word:
    """Check an argument or an environment value, and turn it into text. A ``Secret`` stays one."""
    if isinstance(value, Secret):
        _check_text(what, reveal(value))
        return value
    if isinstance(value, int) and not isinstance(value, bool):
        # The base class's method gives an IntEnum's number, where ``repr`` would give its name.
        return int.__repr__(value)
    if isinstance(value, float):
        return float.__repr__(value)
    if isinstance(value, list | tuple):
        raise TypeError(f"{what} is a {type(value).__name__}; unpack it with *")
    text = path(what, value, "str, bytes, a path, int or float")
    return PathWord(text) if isinstance(value, os.PathLike | PathWord) else text


def path(what: str, value: object, expected: str = "a path") -> str:
    """Check a path, or any other text for the system, and return it as a plain ``str``.

    ``expected`` says what the value should have been, for the message of the ``TypeError``.
    """
    if not isinstance(value, str | bytes | os.PathLike):
        given = "None" if value is None else type(value).__name__
        raise TypeError(f"{what} must be {expected}, not {given}")
    # The base class's method gives a str enum's value, where ``str`` would give its name.
    text = str.__str__(os.fsdecode(value))
    _check_text(what, text)
    return text


def _check_text(what: str, text: str) -> None:
    """Refuse text that the system could not pass to a program."""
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
    """Make a path absolute. ``abspath`` would collapse ``link/..``, which changes its meaning."""
    return name if os.path.isabs(name) else os.path.join(os.getcwd(), name)


def within(outer: str | None, directory: str | None) -> str | None:
    """Where ``cd outer; cd directory`` would lead. Either may be left out."""
    if outer is None or directory is None:
        return outer if directory is None else directory
    return os.path.join(outer, directory)


def overlay(what: str, env: object) -> Overlay:
    """Check an ``env`` mapping, and return its entries sorted by name."""
    if env is None:
        return ()
    if not isinstance(env, Mapping):
        raise TypeError(f"{what} must be a mapping, not {type(env).__name__}")
    entries: dict[str, Word | None] = {}
    for key, value in env.items():
        name = path(f"a name in {what}", key, "str")
        if not name or "=" in name:
            shown = name.partition("=")[0]  # The rest may be a secret value.
            raise ValueError(f"{shown!r} in {what}: a name cannot be empty or hold '='")
        if sys.platform == "win32":
            # Windows ignores the case of names, and ``os.environ`` keeps them in capitals.
            name = name.upper()
        entries[name] = None if value is None else word(f"{what}[{name!r}]", value)
    return tuple(sorted(entries.items()))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value
