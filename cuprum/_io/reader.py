"""The iterables that ``Process.lines`` and ``Process.chunks`` return."""

from collections.abc import Awaitable, Callable, Iterator
from itertools import chain
from typing import Generic, Self, TypeVar

_T = TypeVar("_T")


class Reader(Generic[_T]):
    """Iterable with ``for`` and with ``async for``, by one thread or task at a time.

    While it is open, the child is held back rather than have output dropped. ``close`` it, or use
    it as a ``with`` block, to let the child run on unread. Like a file, it also closes when the
    last reference to it goes.
    """

    def __init__(
        self,
        fetch: Callable[[], Iterator[_T] | None],
        fetch_async: Callable[[], Awaitable[Iterator[_T] | None]],
        close: Callable[[], None],
    ) -> None:
        self._fetch = fetch
        self._fetch_async = fetch_async
        self._close = close
        self._batch: Iterator[_T] = iter(())

    def close(self) -> None:
        """Stop reading. The next reader goes on where this one left off."""
        self._batch = iter(())
        self._close()

    def __del__(self) -> None:
        if hasattr(self, "_close"):  # An interruption may have cut ``__init__`` short.
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[_T]:
        # With chain, no Python code runs between one item of a batch and the next.
        return chain(self._batch, chain.from_iterable(iter(self._next_batch, None)))

    def _next_batch(self) -> Iterator[_T] | None:
        return self._fetch()

    def __next__(self) -> _T:
        for item in self._batch:
            return item
        self._batch = self._fetch() or iter(())
        return next(self._batch)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        for item in self._batch:
            return item
        self._batch = await self._fetch_async() or iter(())
        for item in self._batch:
            return item
        raise StopAsyncIteration
