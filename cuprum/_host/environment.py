"""Reads this program's environment variables without the cost of going through ``os.environ``.

To decode all our variables, only for ``Popen`` to encode them again, takes a tenth of a spawn.
"""

import os
from collections.abc import Mapping
from functools import lru_cache

from cuprum._host import native

_Variables = dict[bytes, bytes]

_RAW: _Variables = vars(native.os)["environ"]
"""On POSIX, CPython's ``os.environ`` keeps its variables here, as the bytes that a child gets."""
_STANDARD = os.environ if any(each is _RAW for each in vars(os.environ).values()) else None
_decoded = lru_cache(8)(os.fsdecode)
"""Each run reads ``PATH``, which is long and seldom changes."""


class _Name(bytes):
    """The name of one of our variables, which cannot have an "=" in it.

    ``Popen`` checks that for each name. With plain ``bytes`` the check raises and catches an error
    internally, which is a third of the time that ``Popen`` spends on an environment.
    """

    __contains__ = frozenset().__contains__


_latest: tuple[_Variables, _Variables] = {}, {}
"""The variables as we last saw them, and the same with each name as a ``_Name``. The pair is
replaced whole, so racing threads always get one that matches."""


def raw_variables() -> _Variables | None:
    """A copy of the variables as bytes, or None if ``os.environ`` is not backed by those.

    A test may have replaced ``os.environ``.
    """
    global _latest
    if (latest := _latest)[0] != _RAW:
        _latest = latest = (seen := _RAW.copy()), {_Name(name): seen[name] for name in seen}
    return latest[1].copy() if os.environ is _STANDARD else None


def with_changes(variables: _Variables, changes: Mapping[str, str | None]) -> _Variables:
    """Make the changes in ``variables``, and return that. A value of None removes a variable.

    The names in ``changes`` were checked when the user gave them.
    """
    for name, value in changes.items():
        if value is None:
            variables.pop(os.fsencode(name), None)
        else:
            variables[_Name(os.fsencode(name))] = os.fsencode(value)
    return variables


def getenv(name: str) -> str | None:
    if os.environ is not _STANDARD:
        return os.environ.get(name)
    return None if (value := _RAW.get(name.encode())) is None else _decoded(value)
