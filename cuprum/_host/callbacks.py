"""Callbacks that take no arguments, and the two defaults for when there is nothing to call."""

from collections.abc import Callable
from typing import TypeAlias

Callback: TypeAlias = Callable[[], object]


def do_nothing() -> None:
    """For a callback that nobody has asked for."""


def never() -> bool:
    """For a wait that has no condition of its own, and so lasts until the end or a deadline."""
    return False
