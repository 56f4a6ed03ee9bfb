"""Checks of one value each. They are given its name, for the message, and return it."""

import codecs
import signal
import sys
from inspect import iscoroutinefunction


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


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
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
    if iscoroutinefunction(value):
        raise TypeError(f"{name} is called and not awaited, so it cannot be async")
    return value


def codec(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be str, not {type(value).__name__}")
    try:
        "".encode(value) if name == "encoding" else codecs.lookup_error(value)
    except LookupError as error:
        raise ValueError(f"{name}: {error}") from None
    return value
