"""Puts a run's input into its feed, drawing an iterable no faster than the child takes it."""

import codecs
from collections.abc import AsyncIterable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.state import PipePhase, RunPhase
from cuprum._engine.handover import Handover
from cuprum._host.interrupts import is_interruption
from cuprum._host.wakeup import AsyncWakeup, new_wakeup
from cuprum._options.settings import Settings

_ITEMS_AT_A_TIME = 256
_MOST_BATCHES = 64
_LONGEST_STEP = 5_000_000
_QUICK = 10_000
"""An iterable that gives a piece within this many nanoseconds had it ready."""
_GATHERING_TIME = 2_000_000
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
    if executor is None or feed.ended or feed.closed or handover.is_inherited:
        return False
    end, ends = run.launch.write_ends[0], run.launch.ends
    return executor.loop.system.write_now(end, ends, data, lambda: feed.is_flushed)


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
        self._now = handover.engine.now
        self._encode = settings.encoder(self._run.plan.secrets)
        self._source = settings.input
        # A chain never asks again once it has met the end, for which a terminal would wait anew.
        self._items = chain(iter(self._source)) if isinstance(self._source, Iterable) else None
        self._failed = False
        self._is_utf8 = codecs.lookup(settings.encoding).name == "utf-8"
        self._news: set[bool] = set()
        """It stops being empty when the supervisor has written input, read output, or finished."""
        self._run.listeners.append(partial(self._news.add, True))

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
        try:
            if not self._hungry:
                return False
            self._news.clear()
            began = self._now()
            self._put(next(self._items, _END), is_quick=self._now() - began < _QUICK)
            for _ in range(_MOST_BATCHES):
                # After news the supervisor has to be woken again, and the iterable may be waiting
                # for what a callback makes of the output.
                if self._news or not self._hungry or self._now() - began > _LONGEST_STEP:
                    break
                self._draw_batch(self._items)
        except BaseException as error:
            self._give_up(error)
        return True

    def _draw_batch(self, items: Iterator[object]) -> None:
        """Add to the feed without waking the supervisor, which has yet to look until there is news.

        Each piece is there at once, so it goes out even if the iterable then blocks.
        """
        feed, news, is_utf8 = self._run.feed, self._news, self._is_utf8
        append, encode = feed.pieces.append, self._encode
        room = whole_room = READ_AHEAD - (feed.queued - feed.written)
        data = None
        try:
            for item in islice(items, _ITEMS_AT_A_TIME):
                if type(item) is str and is_utf8:
                    try:
                        data = item.encode()
                    except UnicodeEncodeError:
                        data = encode(item)  # Which knows the error handler.
                else:
                    data = item if type(item) is bytes else encode(item)
                append(data)
                room -= len(data)
                if news or room <= 0:
                    self._announce()
                    break
        finally:
            feed.queued += whole_room - room
        if data is None:
            end(self._handover)

    def _announce(self, is_quick: bool = False) -> None:
        """Have the supervisor look at the feed.

        If the iterable had its piece ready, more will follow, so they are left to gather. If it
        made us wait, it may be one side of a conversation, and the piece goes at once.
        """
        handover = self._handover
        if not self._run.feed.idle or (executor := handover.executor) is None:
            return
        if is_quick and self._run.feed.has_room and handover.engine.threaded:
            loop = executor.loop
            loop.post(partial(loop.call_at, self._now() + _GATHERING_TIME, executor.notify))
        else:
            handover.notify()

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
        from anyio import get_cancelled_exc_class

        cancelled = get_cancelled_exc_class()
        assert isinstance(self._source, AsyncIterable)
        self._run.listeners.append(wakeup.notify)
        try:
            items = aiter(self._source)
            while not self._over:
                for _ in range(_ITEMS_AT_A_TIME):
                    if self._hungry:
                        self._put(await anext(items, _END))
                await wakeup.wait(0 if self._hungry or self._over else None)
        except BaseException as error:
            if isinstance(error, (GeneratorExit, cancelled)):
                raise
            self._failed = True
            self._handover.fail(error)

    def _put(self, item: object, is_quick: bool = False) -> None:
        if item is _END:
            end(self._handover)
        else:
            feed, data = self._run.feed, self._encode(item)
            feed.queued += len(data)
            feed.pieces.append(data)
            self._announce(is_quick)

    def _give_up(self, error: BaseException) -> None:
        self._failed = True
        if is_interruption(error) and not self._run.live:
            raise error
        self._handover.fail(error)
