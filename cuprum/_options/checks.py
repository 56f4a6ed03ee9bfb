"""Checks of one value each.

A check is given the name of the option, for its message, and the value. It returns the value in the
form that the rest of the library uses: a duration, for example, becomes integer nanoseconds.
"""

import codecs
import math
import os
import signal
import sys
from collections.abc import AsyncIterable, Callable, Iterable
from datetime import timedelta
from functools import partial
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from typing import Any, TypeAlias, get_args

from cuprum._command import arguments
from cuprum._command.arguments import flag as flag
from cuprum._command.command import Command, Pipeline
from cuprum._command.secrets import Secret
from cuprum._core.state import CleanupScope

Check: TypeAlias = Callable[[str, object], object]

# The most bytes that the names in the ``spare`` option may take up. They have to fit in one of the
# records that we keep for the watcher, the process that cleans up if this program dies.
_MAX_SPARE_NAMES_SIZE = 4096

Duration: TypeAlias = float | timedelta | None

_FOREVER = 1e12
"""A duration of more seconds than this, such as ``math.inf``, counts as no limit at all."""


def of_type(name: str, value: object, kind: Any, words: str) -> Any:
    """Check the value's type. ``words`` is what the message calls that type."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {words}, not {type(value).__name__}")
    return value


def count(name: str, value: object, least: float = 0, most: float = math.inf) -> int:
    """Check that the value is an integer within these bounds. A bool does not count as one."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if value > most:
        raise ValueError(f"{name} must be at most {most}, not {value}")
    return value


def nanoseconds(name: str, duration: object) -> int | None:
    """Convert seconds or a timedelta to nanoseconds. Return None if the duration sets no limit."""
    if duration is None:
        return None
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, (int, float)):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(duration).__name__}")
    if -_FOREVER <= duration <= _FOREVER:
        return round(duration * 1_000_000_000)
    if isinstance(duration, float) and math.isnan(duration):
        raise ValueError(f"{name} must not be NaN")
    return None if duration > 0 else round(-_FOREVER * 1e9)


def non_negative(name: str, duration: object) -> int | None:
    """Convert a duration as ``nanoseconds`` does, but refuse a negative one."""
    length = nanoseconds(name, duration)
    if length is not None and length < 0:
        raise ValueError(f"{name} must not be negative")
    return length


def one_of(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def signal_number(name: str, value: object) -> int:
    number = int(count(name, value, 1))
    if number not in signal.valid_signals():
        raise ValueError(f"{name} is not a signal: {number}")
    if sys.platform == "win32" and number not in (signal.SIGTERM, signal.SIGINT, signal.SIGBREAK):
        raise ValueError(f"{name} must be SIGTERM, SIGINT or SIGBREAK on Windows")
    return number


def callback(name: str, value: object) -> object:
    """Check a callback that we call and do not await."""
    if is_async(awaitable_callback(name, value)):
        raise TypeError(f"{name} is called and not awaited, so it cannot be async")
    return value


def awaitable_callback(name: str, value: object) -> object:
    """Check that the value can be called, and that a call would run its body or can be awaited.

    Calling a generator function runs none of it, so the data passed to it would be lost.
    """
    refuse_cuprum_object(name, value)
    of_type(name, value, Callable, "callable")
    for function in (value, type(value).__call__):
        if isgeneratorfunction(function) or isasyncgenfunction(function):
            raise TypeError(f"{name} is a generator function, whose body a call would not run")
    return value


def is_async(value: object) -> bool:
    """Whether the value is an async function, or an object whose ``__call__`` is one."""
    return callable(value) and any(map(iscoroutinefunction, (value, type(value).__call__)))


def has_async(value: object, method: str) -> bool:
    return is_async(getattr(value, method, None))


def is_async_input(value: object) -> bool:
    """Whether an async call awaits this ``input``. It may be an ordinary iterable as well."""
    return isinstance(value, AsyncIterable) or has_async(value, "read")


def refuse_cuprum_object(name: str, value: object) -> None:
    """Refuse a command, or one of cuprum's own functions or classes, as a callback or a stream.

    All of these are callable, so they would pass for a callback. But calling a command only adds
    arguments to it, so the data would be lost without any error.
    """
    if isinstance(value, Command | Pipeline):
        is_stream = name in ("input", "stdin", "stdout", "stderr")
        hint = "to connect two commands, join them with |" if is_stream else "nothing would run it"
        raise TypeError(f"{name} cannot be a command; {hint}")
    public_name = getattr(value, "__name__", None)
    if isinstance(public_name, str) and vars(sys.modules["cuprum"]).get(public_name) is value:
        raise TypeError(f"{name} cannot be cuprum.{public_name} itself")


def codec(name: str, value: object) -> str:
    """Check ``encoding`` or ``errors``, as ``name`` says, against Python's codec registry."""
    text: str = of_type(name, value, str, "str")
    try:
        "".encode(text) if name == "encoding" else codecs.lookup_error(text)
    except LookupError as error:
        raise ValueError(f"{name}: {error}") from None
    return text


def or_none(check: Check) -> Check:
    """Make a check that accepts None, and gives any other value to ``check``."""
    return lambda name, value: None if value is None else check(name, value)


def choice_of(literal: object) -> Check:
    """Make a check that accepts the values of a ``Literal`` type."""
    return partial(one_of, choices=get_args(literal))


def none_or_a(kind: type) -> Check:
    return or_none(partial(of_type, kind=kind, words=f"a {kind.__name__}"))


def leftovers(name: str, value: object) -> CleanupScope:
    return CleanupScope(one_of(name, value, ("group", "all", "keep")))


def program_names(name: str, value: object) -> tuple[str, ...]:
    """Check the ``spare`` option, and reduce each path in it to its last part."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a collection of program names, such as ['tmux']")
    names = tuple(os.path.basename(arguments.path(f"a name in {name}", each)) for each in value)
    if not all(names) or sum(len(os.fsencode(each)) + 8 for each in names) > _MAX_SPARE_NAMES_SIZE:
        problem = f"an empty name, or names of over {_MAX_SPARE_NAMES_SIZE} bytes"
        raise ValueError(f"{name} has {problem}")
    return names


def stream(name: str, value: object) -> object:
    """Refuse None as ``stdin``, ``stdout`` or ``stderr``.

    Any other value is checked in ``routing.py``, since what is valid depends on the other options.
    """
    if value is None:
        raise TypeError(f"{name}=None is ambiguous: say INHERIT or DEVNULL, or leave it out")
    return value


def input_source(name: str, value: object) -> object:
    """Check the type of ``input``. The items of an iterable are checked when they are encoded."""
    refuse_cuprum_object(name, value)
    if getattr(value, "_drops_line_ends", False) is True:
        raise ValueError(f"{name} would lose the line ends; read those lines with keepends=True")
    if not (isinstance(value, Secret | Iterable | None) or is_async_input(value)):
        hint = "; a file goes in stdin" if isinstance(value, os.PathLike) else ""
        given = type(value).__name__
        raise TypeError(f"{name} must be str, bytes or an iterable of them, not {given}{hint}")
    return value
