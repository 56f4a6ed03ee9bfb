"""Reads this program's environment variables without the cost of going through ``os.environ``.

To decode all our variables, only for ``Popen`` to encode them again, takes a tenth of a spawn.
"""

import os

from cuprum._host import native

_RAW: dict[bytes, bytes] = vars(native.os)["environ"]
"""On POSIX, CPython's ``os.environ`` keeps its variables here, as the bytes that a child gets."""
_STANDARD = os.environ if any(each is _RAW for each in vars(os.environ).values()) else None


def raw_variables() -> dict[bytes, bytes] | None:
    """The variables as bytes, or None if ``os.environ`` is not backed by those. Do not change them.

    A test may have replaced ``os.environ``.
    """
    return _RAW if os.environ is _STANDARD else None


def getenv(name: str) -> str | None:
    if os.environ is not _STANDARD:
        return os.environ.get(name)
    return None if (value := _RAW.get(name.encode())) is None else os.fsdecode(value)
