"""Checks the attributes that a child can be given on POSIX. None stands for one that is not set."""

import os
import sys
from collections.abc import Iterable

from cuprum._host.interrupts import ignoring


def descriptors(what: str, value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must be a collection of descriptors, such as [file.fileno()]")
    numbers = {_number(f"a descriptor in {what}", each, "an int from fileno()") for each in value}
    if numbers:
        _refuse_on_windows(what)
    return tuple(sorted(numbers))


def open_descriptors(what: str, value: object) -> tuple[int, ...] | None:
    numbers = descriptors(what, value)
    for number in numbers or ():
        if not _is_open(number):
            raise ValueError(f"{what} holds {number}, which is not an open descriptor")
    return numbers


def _is_open(descriptor: int) -> bool:
    with ignoring(OSError, OverflowError):
        os.fstat(descriptor)
        return True
    return False


def _number(what: str, value: object, expected: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be {expected}, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{what} must not be negative")
    return int(value)


def _refuse_on_windows(what: str) -> None:
    if sys.platform == "win32":
        raise ValueError(f"{what} is not available on Windows")
