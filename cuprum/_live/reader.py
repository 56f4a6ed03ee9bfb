"""``Reader``, the iterator over a live run's lines or chunks.

Items are fetched in *batches*, each a plain iterator over what had come, so that no Python code
runs between one line and the next.
"""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Self, TypeAlias, TypeVar

from cuprum._io.lines import Lines, LineTooLong
from cuprum._io.subscription import next_chunk
from cuprum._live import failed_waits
from cuprum._live.reading import ReaderClaim, Streams, Waiter, this_thread
from cuprum._run.run import Run
from cuprum._run.waiting import Steps, drive

_T = TypeVar("_T")
Take: TypeAlias = Callable[[Sequence[Lines]], Iterator[_T] | None]
"""A function that returns the next batch of the pipes, or None if nothing has come."""


def take_chunk(pipes: Sequence[Lines]) -> Iterator[bytes] | None:
    chunk = next_chunk([pipe.source for pipe in pipes])
    return None if chunk is None else iter([chunk[1]])


class Reader(AsyncIterator[_T]):
    """An iterator over a run's lines or chunks. It works with both ``for`` and ``async for``.

    Only one thread or task may read from it at a time. While it is open, no output is dropped: the
    command is made to wait if it gets too far ahead of you. Like a file, a reader is closed at the
    end of a ``with`` or ``async with`` block, or when the last reference to it goes away.
    """

    _batch: Iterator[_T] = iter(())
    _claim: ReaderClaim | None = None
    """This default stays if ``__init__`` raises. The finalizer still calls ``close`` then."""

    def __init__(self, run: Run, streams: Streams, pipes: list[Lines], take: Take[_T]) -> None:
        self._run, self._streams, self._pipes, self._take = run, streams, pipes, take
        self._claim = streams.claim(pipes, is_file=False)
        self._claim.hold()

    @property
    def _drops_line_ends(self) -> bool:
        """The check of the ``input`` option asks this, since a child would get one long line."""
        return isinstance(self._take, partial) and not self._take.args[0].keepends

    def close(self) -> None:
        """Stop reading.

        If the reader came from a :class:`Process`, the process keeps running, and its next reader
        continues from here. If it came from :func:`iter_lines` or :func:`iter_bytes`, the command
        is stopped.
        """
        self._batch = iter(())
        if self._claim is not None:
            self._claim.close()

    async def aclose(self) -> None:
        """The async form of :meth:`close`. If it stops a run, it waits until the processes have
        gone."""
        self.close()

    def __del__(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __iter__(self) -> Iterator[_T]:
        # The bound method keeps a reference to us. In ``for line in process.lines()`` nothing else
        # does, so ``__del__`` would otherwise close the reader.
        return chain(self._batch, chain.from_iterable(iter(self._fetch, None)))

    def __next__(self) -> _T:
        for item in self._batch:
            return item
        return next(self._fetch() or self._batch)

    async def __anext__(self) -> _T:
        for item in self._batch:
            return item
        for item in await self._fetch_async() or ():
            return item
        raise StopAsyncIteration

    def _fetch(self) -> Iterator[_T] | None:
        return drive(self._run, self._next_batch(this_thread()))

    async def _fetch_async(self) -> Iterator[_T] | None:
        from cuprum._run import awaiting

        return await awaiting.drive(self._run, self._next_batch(awaiting.identity()))

    def _next_batch(self, by: Waiter) -> Steps[Iterator[_T] | None]:
        """Wait for a batch, and make it the present one. Return None at the end of the output."""
        streams, pipes, batch = self._streams, self._pipes, None

        def has_come() -> object:
            nonlocal batch
            if (batch := self._take(pipes)) is None:
                streams.raise_if_output_dropped(pipes)
            return batch

        if (claim := self._claim) is None or claim.is_closed:
            return None
        claim.note_read(by)
        with streams.not_reading(by, False, pipes), streams.only_read(pipes):
            # A task lets the others run before each batch. If the child prints without pause it
            # would otherwise never wait, and would starve the event loop.
            if by != this_thread():
                yield self._run.engine.now()
                if claim.is_closed:
                    return None
            with suppress(LineTooLong):
                if not (yield from self._run.until(has_come)):
                    streams.check_the_end(pipes)
                self._batch = batch or iter(())
                return batch
            return (yield from failed_waits.end_for_a_long_line(self._run))
