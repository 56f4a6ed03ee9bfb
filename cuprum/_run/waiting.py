"""Each operation is written once, as a generator of waits. This is the driver that blocks on them.

Such a generator looks at what it wants, and if that has not come it yields. The driver then sleeps
until the supervisor calls the subject's listeners. ``awaiting.py`` has the driver that awaits.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeAlias, TypeVar

from cuprum._core.verdict import winning_interruption
from cuprum._engine.supervisor import Engine
from cuprum._host.threads import Callback, new_wakeup

T = TypeVar("T")
Steps: TypeAlias = Generator[int | None, None, T]
"""Yields the time by which to resume, if nothing wakes it sooner."""

_MOST_ERRORS = 3


class Notifier(Protocol):
    """Anything that can be waited for. It calls its listeners when it is worth looking again."""

    engine: Engine
    listeners: list[Callback]


class Waitable(Notifier, Protocol):
    """A run or a batch: something with processes that have to go if its caller is interrupted."""

    def interrupt(self, interruption: BaseException) -> None:
        """Ask for them to be stopped. A second call has them killed."""

    def until_stopped(self) -> Steps[None]:
        """The wait that follows ``interrupt``."""

    def conclude_later(self) -> None:
        """Nobody is going to wait for it."""


def drive(subject: Notifier, steps: Steps[T]) -> T:
    wakeup = new_wakeup()
    subject.listeners.append(wakeup.notify)
    try:
        while True:
            subject.engine.wait(wakeup, next(steps))
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        subject.listeners.remove(wakeup.notify)
        steps.close()


def drive_to_the_end(subject: Waitable, steps: Steps[T]) -> T:
    """Whatever interrupts the steps is raised only once their processes are gone."""
    try:
        return drive(subject, steps)
    except BaseException as first:
        interruptions = [first]
        while True:
            try:
                subject.interrupt(interruptions[-1])
                drive(subject, subject.until_stopped())
                break
            except BaseException as again:
                note_interruption(subject, interruptions, again)
        if (chosen := winning_interruption(interruptions)) is first:
            raise
        raise chosen from None


def note_interruption(
    subject: Waitable, interruptions: list[BaseException], again: BaseException
) -> None:
    """Add one that came during the clean-up, or raise it if there is no use in waiting on.

    That is so in a coroutine that is being thrown away. It is also so once errors keep coming. One
    may be from a signal handler, but the next is more likely the failure of the wait itself.
    """
    interruptions.append(again)
    errors = sum(isinstance(each, Exception) for each in interruptions)
    if isinstance(again, GeneratorExit) or errors >= _MOST_ERRORS:
        subject.conclude_later()
        raise again


# A queue in which threads and tasks take turns, for those that wait as generators.


class Turns:
    """First come, first served. A lock would not do, since a task must not block on one."""

    def __init__(self, engine: Engine, listeners: list[Callback]) -> None:
        """``listeners`` are called whenever a turn has ended."""
        self.engine = engine
        self.listeners = listeners
        self._queues: dict[int, list[tuple[int, object]]] = {}
        """One for each process, since the threads that were waiting do not survive a fork."""

    @contextmanager
    def place(self) -> Iterator[Callable[[], bool]]:
        """Join the queue for the length of a block, which is given a test of whose turn it is."""
        mine, queue = (threading.get_ident(), object()), self._queues.setdefault(os.getpid(), [])
        try:
            queue.append(mine)
            yield lambda: queue[0] is mine
        finally:
            if mine in queue:
                queue.remove(mine)
            for listener in self.listeners.copy() if queue else ():
                listener()

    def has_this_thread(self) -> bool:
        me = threading.get_ident()
        return any(thread == me for thread, _ in self._queues.get(os.getpid(), []).copy())
