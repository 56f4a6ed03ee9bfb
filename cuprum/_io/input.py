"""Puts a run's input into its feed, drawing an iterable no faster than the child takes it."""

from collections.abc import AsyncIterable, Iterable

from cuprum._core.state import PipePhase, RunPhase
from cuprum._engine.handover import Handover
from cuprum._host.interrupts import is_interruption
from cuprum._host.wakeup import AsyncWakeup, new_wakeup
from cuprum._options.settings import Settings

_ITEMS_AT_A_TIME = 256
_END = object()


def put(handover: Handover, data: bytes) -> None:
    feed = handover.run.feed
    feed.queued += len(data)
    feed.pieces.append(data)
    if feed.idle:
        handover.notify()


def write_now(handover: Handover, data: bytes) -> bool:
    """Write a short piece from this thread, if the system can, which saves waking the supervisor.

    If it returns False, nothing was written.
    """
    run, feed, executor = handover.run, handover.run.feed, handover.executor
    write = None if executor is None else getattr(executor.loop.system, "write_now", None)
    if write is None or feed.ended or feed.closed or handover.is_inherited:
        return False
    return bool(write(run.launch.write_ends[0], run.launch.ends, data, lambda: feed.is_flushed))


def end(handover: Handover) -> None:
    handover.run.feed.ended = True
    handover.notify()


class Feeder:
    """Draws the ``input`` iterable: in the run's home, or in a thread or a task of its own.

    If the iterable raises, the feed is never ended, so the child sees no end of input.
    """

    def __init__(self, handover: Handover, settings: Settings) -> None:
        self._handover = handover
        self._run = handover.run
        self._encode = settings.encoder()
        self._source = settings.input
        self._items = iter(self._source) if isinstance(self._source, Iterable) else None
        self._failed = False

    @property
    def is_async(self) -> bool:
        return self._items is None

    @property
    def _over(self) -> bool:
        return self._failed or self._run.feed.ended or self._run.feed.closed or self._run.done

    @property
    def _hungry(self) -> bool:
        state = self._run.state
        reading = state.phase is RunPhase.RUNNING and state.write_ends[0] is PipePhase.OPEN
        return reading and not self._over and self._run.feed.has_room

    def step(self) -> bool:
        """Whether to call again at once."""
        if self._items is None:
            return False
        output = [buffer.end for buffer in self._run.buffers]
        try:
            for _ in range(_ITEMS_AT_A_TIME):
                if not self._hungry:
                    return False
                self._put(next(self._items, _END))
                if output != [buffer.end for buffer in self._run.buffers]:
                    break  # The iterable may be waiting for what a callback makes of it.
        except Exception as error:
            self._give_up(error)
        return True

    def feed_in_this_thread(self) -> None:
        wakeup = new_wakeup()
        self._run.listeners.append(wakeup.notify)
        try:
            while not self._over:
                if not self.step():
                    wakeup.wait(None)
        finally:
            self._run.listeners.remove(wakeup.notify)

    async def feed_in_this_task(self, wakeup: AsyncWakeup) -> None:
        """For an async iterable, which may hang while the run has to end."""
        assert isinstance(self._source, AsyncIterable)
        self._run.listeners.append(wakeup.notify)
        try:
            items = aiter(self._source)
            while not self._over:
                for _ in range(_ITEMS_AT_A_TIME):
                    if self._hungry:
                        self._put(await anext(items, _END))
                await wakeup.wait(0 if self._hungry or self._over else None)
        except Exception as error:
            self._failed = True
            self._handover.fail(error)

    def _put(self, item: object) -> None:
        if item is _END:
            end(self._handover)
        else:
            put(self._handover, self._encode(item))

    def _give_up(self, error: Exception) -> None:
        self._failed = True
        if is_interruption(error):
            raise error
        self._handover.fail(error)
