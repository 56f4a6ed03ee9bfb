"""Budgets: deadlines that follow the context, nest, and can be paused.

The arithmetic is in ``_core/deadlines.py``. This file lets any thread, task or signal handler pause
a budget while others read it. It uses no lock: a signal handler that interrupted the holder would
wait for ever, and so would a child that was forked while another thread held it.

Instead, a budget's state is a linked list of immutable versions. To change it, a writer finds the
last version and links a new one to it with ``dict.setdefault``, which is atomic. If two writers
race, one link wins, and the loser starts again from the winner's version. So no pause is lost.

Runs in flight register a listener, which is called after each change so that they can move their
deadlines.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cuprum._core import deadlines as core
from cuprum._core.deadlines import Deadline, earliest
from cuprum._host import native
from cuprum._host.event_loops import in_task
from cuprum._options.checks import Duration, flag, nanoseconds
from cuprum._options.following import Followed
from cuprum._system.engines import current_engine

current_budget: "Followed[BudgetClock | None]" = Followed("cuprum_budget", None)


class _Pause:
    """One ``paused()`` block, and the thread that entered it."""

    def __init__(self) -> None:
        self.thread = native.thread.get_ident()


class _Version(NamedTuple):
    """A budget's state between two changes."""

    allowance: core.Allowance | None
    pauses: frozenset[_Pause]
    links: "dict[str, _Version]"
    """Empty in the last version. In any other, the key "next" leads to its successor."""


class BudgetClock:
    """One budget, with the budgets around it. Any thread or task may use it."""

    def __init__(self, length: int | None, outer: "BudgetClock | None") -> None:
        self._now = current_engine().now
        allowance = None if length is None else core.grant(length, self._now())
        self._recent = _Version(allowance, frozenset(), {})
        self.chain: tuple[BudgetClock, ...] = (self, *(outer.chain if outer else ()))
        self.listeners: set[Callable[[], None]] = outer.listeners if outer else set()
        """The callbacks of the runs in flight, to be called when a pause begins or ends. A pause
        also stops the budgets around this one, so the whole chain shares one set."""

    def remaining(self) -> float:
        now = self._now()
        left = [core.time_left(allowance, now) for allowance in self._allowances()]
        return min(left, default=math.inf) / 1e9

    def set_pause_in_chain(self, pause: _Pause, *, active: bool) -> None:
        for each in self.chain:
            each.set_pause(pause, active=active)
        for listener in tuple(self.listeners):
            listener()

    def set_pause(self, pause: _Pause, *, active: bool) -> None:
        """Begin or end a pause of this budget alone. Doing so a second time changes nothing."""
        change = core.pause if active else core.resume
        while (old := self.latest()).allowance and (pause in old.pauses) != active:
            new = _Version(change(old.allowance, self._now()), old.pauses ^ {pause}, {})
            self._recent = old.links.setdefault("next", new)

    def latest(self) -> _Version:
        version = self._recent
        while version.links:
            version = version.links["next"]
        return version

    def _allowances(self) -> list[core.Allowance]:
        return [found for each in self.chain if (found := each.latest().allowance)]

    def deadline(self) -> Deadline | None:
        """The earliest deadline of this budget and those around it, if any has one."""
        deadline = None
        for allowance in self._allowances():
            deadline = earliest(deadline, core.as_deadline(allowance))
        return deadline


class Budget:
    """The clock that :func:`budget` yields. Any thread or task may use it."""

    def __init__(self, clock: BudgetClock) -> None:
        self._clock = clock

    @property
    def remaining(self) -> float:
        """Seconds left in this budget or one around it, whichever has least."""
        return self._clock.remaining()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop this budget and those around it, also for runs in flight.

        Pauses may nest and overlap, from any thread. A run's own ``timeout`` goes on.
        """
        pause = _Pause()
        try:
            try:
                self._clock.set_pause_in_chain(pause, active=True)
                yield
            finally:
                self._clock.set_pause_in_chain(pause, active=False)
        except BaseException:
            # A signal handler may have raised inside the ``finally`` above. If we did not try
            # again, the budget could stay paused, and its runs would never time out.
            self._clock.set_pause_in_chain(pause, active=False)
            raise

    def __repr__(self) -> str:
        return f"<Budget remaining={self.remaining:.3f}s>"


@contextmanager
def budget(duration: Duration, *, shield: bool = False) -> Iterator[Budget]:
    """A deadline for all the runs in the block, and in tasks started from it.

    Budgets nest, and the earliest deadline binds. An expired budget starts nothing. With ``shield``
    it ignores the budgets around it, so that a clean-up can run after they have expired.

    If the main thread enters it outside any task, threads that start in the block follow it too.
    """
    outer = None if flag("shield", shield) else current_budget.get()
    with current_budget.set_to(clock := BudgetClock(nanoseconds("budget", duration), outer)):
        yield Budget(clock)


def remaining() -> float:
    """Seconds until the first of all budgets and enclosing anyio or trio deadlines, or ``inf``.

    ``asyncio.timeout`` cannot be inspected, so it is not counted.
    """
    clock = current_budget.get()
    left = math.inf if clock is None else clock.remaining()
    if in_task():
        import anyio

        left = min(left, max(anyio.current_effective_deadline() - anyio.current_time(), 0.0))
    return left


def _end_pauses_of_other_threads() -> None:
    """In a forked child, end the pauses that other threads of the parent had begun.

    Those threads do not exist in the child, so its budgets would otherwise stay paused for ever.
    """
    clock = current_budget.get()
    for each in clock.chain if clock else ():
        for pause in each.latest().pauses:
            if pause.thread != native.thread.get_ident():
                each.set_pause(pause, active=False)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_end_pauses_of_other_threads)
