"""Budgets: deadlines that follow the context, nest, and can be paused."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cuprum._core import budget as core
from cuprum._core.timeouts import Limit, earliest
from cuprum._host.event_loops import in_task
from cuprum._options.durations import Duration, nanoseconds
from cuprum._system.engines import current_engine

innermost: "ContextVar[Budget | None]" = ContextVar("cuprum_budget", default=None)


class Budget:
    """The clock that :func:`budget` yields. Any thread or task may use it."""

    def __init__(self, length: int | None, outer: "Budget | None") -> None:
        self._now = current_engine().now
        self._allowance = None if length is None else core.grant(length, self._now())
        self._chain: tuple[Budget, ...] = (self, *(outer._chain if outer else ()))
        self._lock = threading.RLock()
        self._runs: set[Callable[[], None]] = set()

    @property
    def remaining(self) -> float:
        """Seconds left in this budget or one around it, whichever has least."""
        now = self._now()
        left = [core.time_left(b._allowance, now) for b in self._chain if b._allowance]
        return min(left, default=math.inf) / 1e9

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop this budget and those around it, also for runs in flight.

        Pauses may nest and overlap, from any thread. A run's own ``timeout`` goes on.
        """
        self._change(core.pause)
        try:
            yield
        finally:
            self._change(core.resume)

    def _change(self, change: Callable[[core.Allowance, int], core.Allowance]) -> None:
        for each in self._chain:
            with each._lock:
                if each._allowance is not None:
                    each._allowance = change(each._allowance, self._now())
        # Every run under any of them is under the outermost.
        for moved in tuple(self._chain[-1]._runs):
            moved()

    def _limit(self) -> Limit | None:
        limit = None
        for each in self._chain:
            limit = earliest(limit, core.as_limit(each._allowance) if each._allowance else None)
        return limit

    def _followers(self) -> set[Callable[[], None]]:
        return self._chain[-1]._runs

    def __repr__(self) -> str:
        return f"<Budget remaining={self.remaining:.3f}s>"


@contextmanager
def budget(duration: Duration) -> Iterator[Budget]:
    """A deadline for all the runs in the block, and in tasks started from it.

    Budgets nest, and the earliest deadline binds. An expired budget starts nothing.
    """
    with entered(Budget(nanoseconds("budget", duration), innermost.get())) as clock:
        yield clock


@contextmanager
def entered(clock: Budget) -> Iterator[Budget]:
    token = innermost.set(clock)
    try:
        yield clock
    finally:
        innermost.reset(token)


def remaining() -> float:
    """Seconds until the first of all budgets and enclosing anyio or trio deadlines, or ``inf``.

    ``asyncio.timeout`` cannot be inspected, so it is not counted.
    """
    clock = innermost.get()
    left = math.inf if clock is None else clock.remaining
    if in_task():
        import anyio

        left = min(left, max(anyio.current_effective_deadline() - anyio.current_time(), 0.0))
    return left
