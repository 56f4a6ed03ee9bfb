"""The base of the public values. Dataclasses would add a third to the cost of importing us."""

from typing import NoReturn, TypeVar

_new, _set = object.__new__, object.__setattr__


class Frozen:
    """Immutable, and compared, hashed and shown by the attributes that its class annotates."""

    def _values(self) -> tuple[object, ...]:
        return tuple(getattr(self, name) for name in type(self).__annotations__)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Frozen) or type(other) is not type(self):
            return NotImplemented
        return self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        fields = (f"{name}={getattr(self, name)!r}" for name in type(self).__annotations__)
        return f"{type(self).__name__}({', '.join(fields)})"

    def __setattr__(self, name: str, value: NoReturn) -> None:
        self.__delattr__(name)

    def __delattr__(self, name: str) -> None:
        from dataclasses import FrozenInstanceError

        raise FrozenInstanceError(f"{type(self).__name__} is immutable, so {name!r} cannot change")


_F = TypeVar("_F", bound=Frozen)


def frozen(kind: type[_F], fields: dict[str, object]) -> _F:
    """A value made of ``fields`` itself, which is quicker than a copy."""
    value = _new(kind)
    _set(value, "__dict__", fields)
    return value
