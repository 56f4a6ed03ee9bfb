"""Makes sure that a block is cleaned up, even if ``__exit__`` never gets to its first line.

A signal handler can raise as ``__exit__`` is entered, where no ``try`` can catch it. But a ``with``
statement looks the method up before it enters, and drops it as the exception leaves. If that
happens before the method has done its work, we clean up there and then.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar, cast

_Exit = TypeVar("_Exit", bound=Callable[..., object])


class Block(Protocol):
    """A context manager, for the thread or task that enters it."""

    _exit: object
    """Set when the method is looked up. The method sets it to None once it needs no stand-in."""

    @property
    def _is_entered(self) -> bool: ...

    def _back_out(self, error: BaseException | None) -> None: ...


class _UnskippableExit:
    """Stands in the class for the method, and notices when a bound copy of it is dropped."""

    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method

    def __get__(self, block: Block | None, owner: type) -> Callable[..., object]:
        if block is None:
            return self._method
        bound = partial(self._method, block)
        if not block._is_entered:
            block._exit = weakref.ref(bound, lambda _: block._back_out(None))
        return bound


def unskippable(method: _Exit) -> _Exit:
    return cast(_Exit, _UnskippableExit(method))
