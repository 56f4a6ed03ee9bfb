"""Checks of one value each. They are given its name, for the message, and return it."""

import codecs
import signal
import sys
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction

from cuprum._command.arguments import flag
from cuprum._command.command import Command, Pipeline

__all__ = ["callback", "codec", "count", "flag", "one_of", "refuse_our_own", "signal_number"]


def count(name: str, value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return value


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
    """Refuses also what can be called and would then do nothing, so that data would be lost."""
    refuse_our_own(name, value)
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    for function in (value, type(value).__call__):
        if iscoroutinefunction(function) or isasyncgenfunction(function):
            raise TypeError(f"{name} is called and not awaited, so it cannot be async")
        if isgeneratorfunction(function):
            raise TypeError(f"{name} is a generator function, whose body a call would not run")
    return value


def refuse_our_own(name: str, value: object) -> None:
    """Calling a command only adds arguments to it, but it would pass for a callback or a sink."""
    if isinstance(value, Command | Pipeline):
        is_stream = name in ("input", "stdin", "stdout", "stderr")
        hint = "to connect two commands, join them with |" if is_stream else "nothing would run it"
        raise TypeError(f"{name} cannot be a command; {hint}")
    public_name = getattr(value, "__name__", None)
    if isinstance(public_name, str) and vars(sys.modules["cuprum"]).get(public_name) is value:
        raise TypeError(f"{name} cannot be cuprum.{public_name} itself")


def codec(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be str, not {type(value).__name__}")
    try:
        "".encode(value) if name == "encoding" else codecs.lookup_error(value)
    except LookupError as error:
        raise ValueError(f"{name}: {error}") from None
    return value
