"""Draws a run's ``input`` iterable, no faster than the child takes what it gives."""

import codecs
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice
from typing import Protocol

from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.state import PipePhase, RunPhase
from cuprum._engine.shared import ControlMessage, SharedRun
from cuprum._engine.supervisor import Engine
from cuprum._host.threads import AsyncWakeup, Callback, new_wakeup
from cuprum._options.settings import Settings

_ITEMS_AT_A_TIME = 256
_MOST_BATCHES = 64
_LONGEST_STEP = 5_000_000
_QUICK = 10_000
"""An iterable that gives a piece within this many nanoseconds had it ready."""
GATHERING_TIME = 2_000_000
"""How long small pieces of input may wait, so that the supervisor wakes once for many."""
_END = object()


class UserCodeGuard(Protocol):
    """What stops the run if the user's iterable raises. See ``UserCode``."""

    def __call__(
        self, on_error: Callback = ..., passing: tuple[type[BaseException], ...] = ...
    ) -> AbstractContextManager[None]: ...


class Feeder:
    """It works for whoever waits for the run, or in a thread or a task of its own.

    If the iterable raises, the input is never ended, so the child cannot take half for the whole.
    """

    def __init__(
        self,
        shared: SharedRun,
        settings: Settings,
        secrets: set[str],
        engine: Engine,
        guard: UserCodeGuard,
    ) -> None:
        self._shared = shared
        self._engine = engine
        self._guard = guard
        self._encode = settings.encoder(secrets)
        self._is_utf8 = codecs.lookup(settings.encoding).name == "utf-8"
        self._source = settings.input
        # A chain never asks again once it has met the end, for which a terminal would wait anew.
        self._items = chain(iter(self._source)) if isinstance(self._source, Iterable) else None
        self._has_stopped = False

    @property
    def is_async(self) -> bool:
        return self._items is None

    @property
    def _is_over(self) -> bool:
        return self._has_stopped or self._shared.is_input_closed or self._shared.done

    @property
    def _room(self) -> int:
        """How many more bytes we may draw now."""
        state = self._shared.state
        is_read = state.phase is RunPhase.RUNNING and state.write_ends[0] is PipePhase.OPEN
        unwritten = self._shared.input_unwritten
        return max(READ_AHEAD - unwritten, 0) if is_read and not self._is_over else 0

    def step(self) -> bool:
        """Draw for a few milliseconds at most. True if it should be called again at once."""
        if self._items is None or not self._room:
            return False
        with self._guard(self._stop):
            now = self._engine.now
            began = now()
            self._put(next(self._items, _END), is_quick=now() - began < _QUICK)
            for _ in range(_MOST_BATCHES):
                if not self._room or now() - began > _LONGEST_STEP or not self._draw(self._items):
                    break
        return True

    def _draw(self, items: Iterator[object]) -> bool:
        """Add pieces for as long as the supervisor has yet to look. False once it has.

        Waking it for each would cost far more than drawing one. Each piece is in the inbox at once,
        though, so it goes out even if the iterable then blocks.
        """
        shared, encode, is_utf8 = self._shared, self._encode, self._is_utf8
        append, data = shared.inbox.append, None
        room = whole_room = self._room
        if not shared.is_input_announced:
            return False  # The iterable may now be waiting for what a callback makes of the output.
        for item in islice(items, _ITEMS_AT_A_TIME):
            if type(item) is str and is_utf8 and item.isascii():
                data = item.encode()
            else:
                data = item if type(item) is bytes else encode(item)
            append(data)
            room -= len(data)
            if room <= 0 or not shared.is_input_announced:
                break
        shared.input_queued += whole_room - room
        if data is None:
            self._put(_END)
        elif room <= 0 or not shared.is_input_announced:
            self._shared.announce_input(0)
            return False
        return True

    def _put(self, item: object, is_quick: bool = False) -> None:
        if item is _END:
            self._stop()
            self._shared.send(ControlMessage.INPUT_ENDED)
            return
        self._shared.queue_input(self._encode(item))
        # If the iterable had its piece ready, more will follow, so they are left to gather. If it
        # made us wait, it may be one side of a conversation, and the piece goes at once.
        gathers = is_quick and self._room and self._engine.threaded
        if not self._shared.is_input_announced or not self._room:
            self._shared.announce_input(GATHERING_TIME if gathers else 0)

    def _stop(self) -> None:
        self._has_stopped = True

    def feed_in_this_thread(self) -> None:
        wakeup = new_wakeup()
        self._shared.listeners.append(wakeup.notify)
        try:
            while not self._is_over:
                if not self.step():
                    wakeup.wait(None)
        finally:
            self._shared.listeners.remove(wakeup.notify)

    async def feed_in_this_task(self, wakeup: AsyncWakeup) -> None:
        """For an async iterable, which may hang while the run has to end."""
        from anyio import get_cancelled_exc_class

        assert isinstance(self._source, AsyncIterable)
        self._shared.listeners.append(wakeup.notify)
        with self._guard(self._stop, passing=(GeneratorExit, get_cancelled_exc_class())):
            items = aiter(self._source)
            while not self._is_over:
                for _ in range(_ITEMS_AT_A_TIME):
                    if self._room:
                        self._put(await anext(items, _END))
                await wakeup.wait(0 if self._room or self._is_over else None)
