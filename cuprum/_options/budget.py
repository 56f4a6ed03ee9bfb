"""Budgets: deadlines that all the runs in a block share, and that can nest and be paused.

The arithmetic is in ``_core/deadlines.py``, where an *allowance* is one budget's length, its end
and its count of pauses. This file lets any thread, task or signal handler pause a budget while
others read it. It uses no lock: a signal handler that interrupted the lock's holder would wait for
ever, and so would a child that was forked while another thread held the lock.

Instead, a budget's state is a linked list of immutable *versions*. To change the state, a writer
finds the last version and links a new one to it with ``dict.setdefault``, which is atomic. If two
writers race, one link wins, and the loser starts again from the winner's version. So no pause is
lost, and a reader never sees half of a change.

Each run in flight registers a listener, which is called after every change so that the run can move
its deadline. ``Launcher._follow_budget`` in ``_run/launcher.py`` is that listener.
"""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from cuprum._core import deadlines as core
from cuprum._core.deadlines import Deadline, earliest
from cuprum._host import native
from cuprum._host.event_loops import in_task
from cuprum._options.checks import Duration, flag, nanoseconds
from cuprum._options.following import ThreadInheritedVar
from cuprum._system.engines import current_engine

current_budget: "ThreadInheritedVar[BudgetClock | None]" = ThreadInheritedVar("cuprum_budget", None)
"""The innermost budget around the present code, or None outside all budgets."""


class _Pause:
    """One ``paused()`` block, and the thread that entered it."""

    def __init__(self) -> None:
        self.thread = native.thread.get_ident()


class _Version(NamedTuple):
    """A budget's state between two changes."""

    allowance: core.Allowance | None
    """The budget's time, or None if it has no limit, in which case pauses are not recorded."""
    pauses: frozenset[_Pause]
    """The pauses that are under way. With this set, ending a pause twice does no harm."""
    links: "dict[str, _Version]"
    """Empty in the last version. In any other, the key "next" leads to its successor."""


class BudgetClock:
    """The state of one budget, linked to the budgets around it. Any thread or task may use it.

    Runs hold this object. The user's program sees only the ``Budget`` that wraps it.
    """

    def __init__(self, length: int | None, outer: "BudgetClock | None") -> None:
        self._now = current_engine().now
        allowance = None if length is None else core.grant(length, self._now())
        self._recent = _Version(allowance, frozenset(), {})
        """Where the search for the last version starts. A slow writer may overwrite this with an
        older version than a faster writer has stored, so always read the state through
        ``latest``."""
        self.chain: tuple[BudgetClock, ...] = (self, *(outer.chain if outer else ()))
        """This budget and all those around it, innermost first."""
        self.listeners: set[Callable[[], None]] = outer.listeners if outer else set()
        """The callbacks of the runs in flight, to be called when a pause begins or ends. A pause
        also stops the budgets around this one, so the whole chain shares one set."""

    def remaining(self) -> float:
        """The seconds left in the chain's tightest budget, or ``inf`` if none has a limit."""
        now = self._now()
        left = [core.time_left(allowance, now) for allowance in self._allowances()]
        return min(left, default=math.inf) / 1e9

    def set_pause_in_chain(self, pause: _Pause, *, active: bool) -> None:
        """Begin or end a pause of this budget and those around it, and tell the runs in flight."""
        for each in self.chain:
            each.set_pause(pause, active=active)
        # This races with a run that is starting in another thread. That run adds its listener and
        # then reads the deadline, whereas we change the deadline and then read the listeners. So
        # either we call its listener, or it reads the new deadline. If either side swapped its two
        # steps, the run could keep a stale deadline. We loop over a copy, since runs come and go.
        for listener in tuple(self.listeners):
            listener()

    def set_pause(self, pause: _Pause, *, active: bool) -> None:
        """Begin or end a pause of this budget alone. Doing so a second time changes nothing."""
        change = core.pause if active else core.resume
        # Only one writer's ``setdefault`` can link a successor to ``old``. If another thread or a
        # signal handler got there first, ``new`` is dropped. The last version then still lacks our
        # change, so the loop makes the change again on top of that version. Plain assignment would
        # overwrite the other writer's change.
        while (old := self.latest()).allowance and (pause in old.pauses) != active:
            new = _Version(change(old.allowance, self._now()), old.pauses ^ {pause}, {})
            self._recent = old.links.setdefault("next", new)

    def latest(self) -> _Version:
        """The budget's present state, which is the last version in the list."""
        version = self._recent
        while version.links:
            version = version.links["next"]
        return version

    def _allowances(self) -> list[core.Allowance]:
        return [found for each in self.chain if (found := each.latest().allowance)]

    def deadline(self) -> Deadline | None:
        """The earliest deadline of this budget and those around it, if any has one."""
        return reduce(earliest, map(core.as_deadline, self._allowances()), None)


class Budget:
    """The object that ``with budget(...)`` gives you. Any thread or task may use it."""

    def __init__(self, clock: BudgetClock) -> None:
        self._clock = clock

    @property
    def remaining(self) -> float:
        """The seconds left in this budget, or in a budget around it if that has fewer."""
        return self._clock.remaining()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pause this budget and those around it, for the length of a ``with`` block.

        The pause also applies to commands that are already running, but it does not pause a run's
        own ``timeout``. Pauses may nest and overlap, and any thread may make one.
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
    """Set one deadline for all the runs in a ``with`` block, and in tasks started from it.

    You can nest budgets, and the earliest deadline applies. Once a budget has run out, no command
    can start inside it. With ``shield=True``, the budget ignores those around it, so that you can
    clean up after they have run out.

    If the main thread enters the block outside any async task, the budget also applies to threads
    that are started in the block.
    """
    outer = None if flag("shield", shield) else current_budget.get()
    with current_budget.set_to(clock := BudgetClock(nanoseconds("budget", duration), outer)):
        yield Budget(clock)


def remaining() -> float:
    """Return the seconds left until the earliest deadline, or ``inf`` if there is none.

    This counts every :func:`budget` around the call, and the deadlines of anyio and trio. It does
    not count ``asyncio.timeout``, which cannot be inspected.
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
