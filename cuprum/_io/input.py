"""Feeds a run from its ``input`` iterable, no faster than the child reads.

To *draw* is to take the next piece from the iterable. Pieces are encoded and appended to the run's
inbox, and the supervisor writes them to the child. To *announce* input is to wake the supervisor
for it. That costs far more than drawing a piece, so many pieces share one announcement. See
``SharedRun.announce_input`` for why none is left behind.
"""

from functools import partial
from inspect import currentframe
from typing import Any

from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.state import PipePhase, RunPhase
from cuprum._engine.shared import ControlMessage, SharedRun
from cuprum._engine.supervisor import Engine
from cuprum._host.gathering import Gatherer
from cuprum._host.threads import AsyncWakeup, new_wakeup
from cuprum._options.checks import has_async
from cuprum._options.settings import Settings

# One step draws at most so many batches, and starts no new batch after so many nanoseconds. Whoever
# calls it may have output to deliver, or an event loop to return to.
_MOST_BATCHES = 64
_LONGEST_STEP = 5_000_000
_QUICK = 10_000
"""If an iterable gives a piece within this many nanoseconds, we assume that it had it ready."""
GATHERING_TIME = 2_000_000
"""How many nanoseconds small pieces of input may wait, so that the supervisor wakes once for
many."""
_BLOCK = 256 << 10
"""How much we ask of an object that has an async ``read``."""
_RESPONSE_METHODS = {"StreamingResponse.__call__", "StreamingResponse.stream_response"}
_END = object()
"""What we get in place of a piece when the iterable is exhausted."""


class Feeder:
    """Draws the ``input`` iterable of one run. It is the only writer of that run's input.

    Either whoever waits for the run calls ``step``, or the feeder gets a thread or a task of its
    own. If the iterable raises, we never end the input, so the child cannot mistake a part of its
    input for all of it.
    """

    def __init__(
        self, shared: SharedRun, settings: Settings, secrets: set[str], engine: Engine
    ) -> None:
        self._shared = shared
        self._engine = engine
        self._source: Any = settings.input
        self._encode = settings.encoder(secrets)
        self._gatherer: Gatherer | None = None
        self._has_stopped = False

    @property
    def _is_over(self) -> bool:
        return self._has_stopped or self._shared.is_input_closed or self._shared.done

    @property
    def _has_room(self) -> bool:
        """Whether we may draw now, without getting too far ahead of the child."""
        state = self._shared.state
        is_read = state.phase is RunPhase.RUNNING and state.write_ends[0] is PipePhase.OPEN
        return is_read and self._shared.input_unwritten < READ_AHEAD and not self._is_over

    def step(self) -> bool:
        """Draw for a few milliseconds, and return True if this should be called again at once."""
        if not self._has_room:
            return False
        gatherer = self._gatherer = self._gatherer or Gatherer(self._source, self._encode)
        now, interrupt = self._engine.now, partial(gatherer.interrupt, self._queue)
        # The first piece is announced by itself, and the supervisor calls its listeners once it has
        # tried to write that. So what has gathered by then goes out even if the iterable blocks.
        # The step ends then too, since the iterable may be waiting for what a callback makes of the
        # child's answer.
        try:
            self._shared.listeners.append(interrupt)
            gatherer.is_interrupted = False
            began = now()
            self._put(next(gatherer.pieces, _END), is_quick=now() - began < _QUICK)
            for _ in range(_MOST_BATCHES):
                if gatherer.is_interrupted or not self._has_room or now() - began > _LONGEST_STEP:
                    break
                if not gatherer.draw(self._queue):
                    self._put(_END)
        except BaseException:
            self._has_stopped = True
            raise
        finally:
            self._shared.listeners.remove(interrupt)
        return True

    def _put(self, piece: object, is_quick: bool = False) -> None:
        """Queue one piece. For ``_END``, end the input."""
        if piece is _END:
            self._has_stopped = True
            self._shared.send(ControlMessage.INPUT_ENDED)
        else:
            # If the iterable had its piece ready, more will follow, so they are left to gather. If
            # it made us wait, it may be one side of a conversation, and the piece goes at once.
            gathers = is_quick and self._engine.threaded
            self._queue(self._encode(piece), GATHERING_TIME if gathers else 0)

    def _queue(self, data: bytes, delay: int = 0) -> None:
        shared = self._shared
        shared.queue_input(data)
        if (is_full := shared.input_unwritten >= READ_AHEAD) or not shared.is_input_announced:
            shared.announce_input(0 if is_full else delay)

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
        """Draw an async source. It may hang, so it has its own task, which can be cancelled."""
        # Iterating a stream gives lines, and asyncio's own refuses one of more than 64 KiB.
        pieces = None if has_async(self._source, "read") else aiter(self._source)
        while not self._is_over:
            # A source may never have to wait, so we let other tasks run every so often.
            for _ in range(_MOST_BATCHES):
                if not self._has_room:
                    break
                piece = await (self._source.read(_BLOCK) if pieces is None else anext(pieces, _END))
                self._put(_END if pieces is None and not piece else piece)
            await wakeup.wait(0 if self._has_room or self._is_over else None)


def refuse_contested_body(source: object) -> None:
    """Raise if the source is a web request's body, and the response is reading that body too.

    Where the server does not report a disconnect by itself, as uvicorn does not, Starlette's
    streaming response sends from a new task, while its own task reads the request's messages and
    throws them away. We cannot see what it takes, so the child would silently miss parts of its
    input. We can only see, from who has called us, that we are in such a new task.
    """
    if getattr(source, "__qualname__", None) == "Request.stream":
        from traceback import walk_stack  # It is slow to import.

        callers = {frame.f_code.co_qualname for frame, _ in walk_stack(currentframe())}
        if callers & _RESPONSE_METHODS == {"StreamingResponse.stream_response"}:
            raise ValueError(
                "input=request.stream() would lose data, since a streaming response reads the "
                "request too; pass an UploadFile, or `await request.body()`"
            )
