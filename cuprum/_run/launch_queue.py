"""Lets an event loop turn while many of its tasks are starting runs.

A spawn blocks the loop for a millisecond or so. When a thousand calls are gathered, the loop would
make them all before it did anything else, and a run that had timed out meanwhile could not return.
So once launches have followed each other for a while, the rest queue up and go one to a turn.

A call's timeout begins when its turn comes, just as it would have begun when the loop got to it.
Those with the shortest timeouts go first, since their callers are the least able to wait.
"""

import math
from heapq import heappop, heappush
from itertools import count

from anyio import Event
from anyio.lowlevel import RunVar, checkpoint, checkpoint_if_cancelled

from cuprum._host import native
from cuprum._system.engines import current_engine

_LONGEST_BURST = 0.02
_LONGEST_GAP = 0.01
"""Launches that begin within so many seconds of each other are one burst."""


class _LaunchQueue:
    """That of one event loop."""

    def __init__(self) -> None:
        self._burst_began = self._latest = -math.inf
        self._waiting: list[tuple[float, int, Event]] = []
        self._arrivals = count()

    async def wait_for_turn(self, timeout: int | None) -> None:
        now = native.time.monotonic()
        if now - self._latest > _LONGEST_GAP:
            self._burst_began = now
        self._latest = now
        if not self._waiting and now - self._burst_began < _LONGEST_BURST:
            return await checkpoint_if_cancelled()
        turn, is_first = Event(), not self._waiting
        heappush(self._waiting, (timeout or math.inf, next(self._arrivals), turn))
        try:
            await (checkpoint() if is_first else turn.wait())
            await checkpoint_if_cancelled()  # That may have come just after it was woken.
        finally:
            turn.set()  # This also marks the entry of a task that was cancelled.
            self._wake_next()

    def _wake_next(self) -> None:
        """It runs on the loop's next turn, and so after the launch that is about to be made."""
        while self._waiting and self._waiting[0][2].is_set():
            heappop(self._waiting)
        if self._waiting:
            self._waiting[0][2].set()
        else:
            self._burst_began = self._latest = native.time.monotonic()


_queues: RunVar[_LaunchQueue] = RunVar("cuprum_launch_queue")


async def wait_for_turn(timeout: int | None) -> None:
    """A task that has been cancelled gets no turn, so it starts nothing."""
    if not current_engine().threaded:  # A simulated launch takes no time, real or virtual.
        return await checkpoint_if_cancelled()
    if (queue := _queues.get(None)) is None:
        _queues.set(queue := _LaunchQueue())
    await queue.wait_for_turn(timeout)
