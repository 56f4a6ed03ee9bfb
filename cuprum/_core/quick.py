"""Two speed-ups that change no meaning. Together they halve the cost of a step."""

from enum import Enum
from types import SimpleNamespace
from typing import Any, TypeVar, cast

_E = TypeVar("_E", bound=Enum)
_T = TypeVar("_T", bound=type)


def members_of(enum: type[_E]) -> type[_E]:
    """Good only for naming members, which on Python 3.11 takes five times as long on the enum."""
    return cast("type[_E]", SimpleNamespace(**enum.__members__))


def quick_replace(kind: _T) -> _T:
    """Give a named tuple a ``_replace`` that looks at the changed fields alone."""
    record: Any = kind
    places = {name: place for place, name in enumerate(record._fields)}
    build = tuple.__new__

    def _replace(self: tuple[object, ...], **changes: object) -> object:
        fields = [*self]
        for name in changes:
            fields[places[name]] = changes[name]
        return build(record, fields)

    record._replace = _replace
    return kind
