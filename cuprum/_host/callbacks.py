"""Callbacks that take no arguments, and the two that stand for having none."""

from collections.abc import Callable
from typing import TypeAlias

Callback: TypeAlias = Callable[[], object]


def do_nothing() -> None:
    """For a callback that nobody has asked for."""


def never() -> bool:
    """For a wait that has no condition of its own, and so lasts until the end or a deadline."""
    return False
