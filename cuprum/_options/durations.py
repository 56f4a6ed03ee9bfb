"""Durations, as users give them and as the core takes them."""

import math
from datetime import timedelta
from typing import TypeAlias

Duration: TypeAlias = float | timedelta | None

_FOREVER = 1e12


def nanoseconds(name: str, duration: object) -> int | None:
    """None for no limit."""
    if duration is None:
        return None
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(duration).__name__}")
    if duration > _FOREVER:
        return None
    seconds = max(duration, -_FOREVER)
    if math.isnan(seconds):
        raise ValueError(f"{name} must not be NaN")
    return round(seconds * 1e9)


def non_negative(name: str, duration: object) -> int | None:
    length = nanoseconds(name, duration)
    if length is not None and length < 0:
        raise ValueError(f"{name} must not be negative")
    return length
