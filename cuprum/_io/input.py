"""Feeds a run from its ``input`` iterable, no faster than the child reads.

To *draw* is to take the next piece from the iterable. Each piece is encoded and appended to the
run's inbox, and the supervisor writes it to the child. To *announce* input is to wake the
supervisor for it. That costs far more than drawing a piece, so many pieces share one announcement.

The feeder and the supervisor share ``SharedRun.is_input_announced`` without a lock. The feeder
appends a piece first, and then reads the flag. The supervisor clears the flag first, and then
empties the inbox. So if the feeder finds the flag set, the supervisor has yet to empty the inbox,
and will find the piece. If the flag is clear, the feeder announces again. Were either side to swap
its two steps, a piece could be left in the inbox with nobody due to read it.
"""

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

# One step draws at most so many batches of so many items, and starts no new batch after so many
# nanoseconds. Whoever calls it may have output to deliver, or an event loop to return to.
_ITEMS_AT_A_TIME = 256
_MOST_BATCHES = 64
_LONGEST_STEP = 5_000_000
_QUICK = 10_000
"""If an iterable gives a piece within this many nanoseconds, we assume that it had it ready."""
GATHERING_TIME = 2_000_000
"""How many nanoseconds small pieces of input may wait, so that the supervisor wakes once for
many."""
_END = object()
"""What we get in place of a piece when the iterable is exhausted."""


class UserCodeGuard(Protocol):
    """A context manager that stops the run if the user's iterable raises: ``UserCode._guard``."""

    def __call__(
        self, on_error: Callback = ..., passing: tuple[type[BaseException], ...] = ...
    ) -> AbstractContextManager[None]: ...


class Feeder:
    """Draws the ``input`` iterable of one run. It is the only writer of that run's input.

    Either whoever waits for the run calls ``step``, or the feeder gets a thread or a task of its
    own. If the iterable raises, we never end the input, so the child cannot mistake a part of its
    input for all of it.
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
        # Once its iterator has ended, a ``chain`` never asks it again. That matters if the iterable
        # reads from a terminal, which would wait for more typing after its first end of file.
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
        """How many more bytes we may draw now, without getting too far ahead of the child."""
        state = self._shared.state
        is_read = state.phase is RunPhase.RUNNING and state.write_ends[0] is PipePhase.OPEN
        unwritten = self._shared.input_unwritten
        return max(READ_AHEAD - unwritten, 0) if is_read and not self._is_over else 0

    def step(self) -> bool:
        """Draw for a few milliseconds, and return True if this should be called again at once."""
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
        """Draw a batch of pieces under the announcement that has already been made.

        Return False if this step should draw no more, because the supervisor has woken or there is
        no room. Each piece goes into the inbox as soon as it is drawn, so it is written even if the
        iterable then blocks.
        """
        shared, encode, is_utf8 = self._shared, self._encode, self._is_utf8
        append, data = shared.inbox.append, None
        room = whole_room = self._room
        if not shared.is_input_announced:
            # The supervisor has taken the earlier pieces. The iterable may be waiting for what a
            # callback makes of the child's answer, so we return and let the callbacks run.
            return False
        for item in islice(items, _ITEMS_AT_A_TIME):
            if type(item) is str and is_utf8 and item.isascii():
                data = item.encode()
            else:
                data = item if type(item) is bytes else encode(item)
            append(data)
            room -= len(data)
            # The flag has to be read after the append. The top of this file says why.
            if room <= 0 or not shared.is_input_announced:
                break
        # We count the batch only now, so the supervisor's count of written bytes may have been
        # ahead of ours for a moment. That is harmless, since nobody else queues input for this run.
        shared.input_queued += whole_room - room
        if data is None:
            # The batch was empty, so the iterable is exhausted.
            self._put(_END)
        elif room <= 0 or not shared.is_input_announced:
            self._shared.announce_input(0)
            return False
        return True

    def _put(self, item: object, is_quick: bool = False) -> None:
        """Queue one piece and make sure that it is announced. For ``_END``, end the input."""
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
        """Draw an ordinary iterable until it ends or the run takes no more, blocking meanwhile."""
        wakeup = new_wakeup()
        # We listen before we first look for room. If the supervisor makes room between a look and
        # the wait that follows it, the wakeup is then already set, and that wait returns at once.
        self._shared.listeners.append(wakeup.notify)
        try:
            while not self._is_over:
                if not self.step():
                    wakeup.wait(None)
        finally:
            self._shared.listeners.remove(wakeup.notify)

    async def feed_in_this_task(self, wakeup: AsyncWakeup) -> None:
        """Draw an async iterable. It may hang, so it has its own task, which can be cancelled."""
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
