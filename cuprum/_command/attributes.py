"""Checks the attributes that a child can be given on POSIX. None stands for one that is not set."""

import os
import sys
from collections.abc import Iterable
from typing import TypeAlias

from cuprum._command import arguments
from cuprum._host.system_errors import suppress_system_errors

Account: TypeAlias = str | int
"""The name or the id of a user or of a group."""

_LARGEST_ID = 2**32 - 2  # One more is -1 to the system, which means "no change".


def account(what: str, value: object) -> Account | None:
    if value is None:
        return None
    _refuse_on_windows(what)
    return _account(what, value)


def accounts(what: str, value: object) -> tuple[Account, ...] | None:
    if value is None:
        return None
    _refuse_on_windows(what)
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must be a collection of names or ids, such as ['docker']")
    return tuple(_account(f"a group in {what}", each) for each in value)


def umask(what: str, value: object) -> int | None:
    if value is None or value == -1:  # The second is how ``subprocess`` says it.
        return None
    _refuse_on_windows(what)
    if (mask := _number(what, value, "an int, such as 0o077")) > 0o777:
        raise ValueError(f"{what} must be at most 0o777, not {mask:#o}; is it written in octal?")
    return mask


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
        if not is_open(number):
            raise ValueError(f"{what} holds {number}, which is not an open descriptor")
    return numbers


def is_open(descriptor: int) -> bool:
    with suppress_system_errors(OverflowError):
        os.fstat(descriptor)
        return True
    return False


def _account(what: str, value: object) -> Account:
    if isinstance(value, str):
        return arguments.path(what, value)
    if (number := _number(what, value, "a name or an id")) > _LARGEST_ID:
        raise ValueError(f"{what} is too large for an id: {number}")
    return number


def _number(what: str, value: object, expected: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{what} must be {expected}, not {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{what} must not be negative")
    return int(value)


def _refuse_on_windows(what: str) -> None:
    if sys.platform == "win32":
        raise ValueError(f"{what} is not available on Windows")
