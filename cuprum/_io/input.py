"""Draws an ``input`` iterable into the feed, no faster than the child takes it."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import TYPE_CHECKING

from cuprum._core.state import PipePhase, RunPhase
from cuprum._engine.buffer import Feed
from cuprum._engine.shared import SharedRun
from cuprum._engine.wakeup import AsyncWakeup, Wakeup
from cuprum._options.options import Settings

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

_ITEMS_AT_A_TIME = 256
_END = object()


class Feeder:
    """If the iterable raises, the feed is never ended, so the child sees no end of input."""

    def __init__(
        self, job: SharedRun, feed: Feed, settings: Settings, fail: Callable[[Exception], None]
    ) -> None:
        self._job = job
        self._feed = feed
        self._encode = settings.encoder()
        self._fail = fail
        self._source = settings.input
        self._items = iter(self._source) if isinstance(self._source, Iterable) else None
        self._failed = False
        self._group: TaskGroup | None = None

    @property
    def _over(self) -> bool:
        return self._failed or self._feed.ended or self._feed.closed or self._job.done

    @property
    def _hungry(self) -> bool:
        state = self._job.state
        reading = state.phase is RunPhase.RUNNING and state.write_ends[0] is PipePhase.OPEN
        return reading and not self._over and self._feed.has_room

    def step(self) -> bool:
        """Whether to call again at once."""
        if self._items is None:
            return False
        try:
            for _ in range(_ITEMS_AT_A_TIME):
                if not self._hungry:
                    return False
                self._put(next(self._items, _END))
                if self._job.deliveries:
                    break
        except Exception as error:
            self._give_up(error)
        return True

    def feed_in_this_thread(self) -> None:
        wakeup = Wakeup()
        self._job.listeners.append(wakeup.notify)
        while not self._over:
            if not self.step():
                wakeup.wait(None)

    async def start_task(self) -> None:
        """For an async iterable, which may hang while the run has to end."""
        import anyio

        if self._items is not None:
            return
        # Entered by hand, so that no exception passes through it and comes out as a group.
        self._group = await anyio.create_task_group().__aenter__()
        self._reading = anyio.CancelScope()
        self._group.start_soon(self._feed_in_this_task)

    async def stop_task(self) -> None:
        if self._group is not None:
            self._reading.cancel()
            await self._group.__aexit__(None, None, None)

    async def _feed_in_this_task(self) -> None:
        assert isinstance(self._source, AsyncIterable)
        wakeup = AsyncWakeup()
        self._job.listeners.append(wakeup.notify)
        try:
            with self._reading:
                items = aiter(self._source)
                while not self._over:
                    for _ in range(_ITEMS_AT_A_TIME):
                        if self._hungry:
                            self._put(await anext(items, _END))
                    await wakeup.wait(0 if self._hungry or self._over else None)
        except Exception as error:
            self._give_up(error)

    def _put(self, item: object) -> None:
        if item is _END:
            self._feed.end()
        else:
            self._feed.put(self._encode(item))

    def _give_up(self, error: Exception) -> None:
        self._failed = True
        self._fail(error)
