"""Waiting, in a form that blocking calls and async calls can share.

Each operation that has to wait is written once, as a generator that we call its *steps*. The
generator checks whether what it wants has happened, and yields if it has not. A *driver* then
sleeps until the listeners of the *subject*, such as a run or a batch, are called, and resumes the
generator. This file has the driver that blocks its thread, and ``awaiting.py`` has the driver that
awaits.

``Turns``, at the end, is the queue that such generators use in place of a lock.
"""

import os
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeAlias, TypeVar, cast

from cuprum._core.verdict import winning_interruption
from cuprum._engine.supervisor import Engine
from cuprum._host.threads import Callback, new_wakeup


class Readable(NamedTuple):
    """Asks the async driver to wait for a descriptor or a time, and not for the listeners."""

    descriptor: int
    until: int


T = TypeVar("T")
Steps: TypeAlias = Generator[int | Readable | None, None, T]
"""An operation that waits. It yields the time at which to resume it if nothing wakes it sooner, or
None for no such time. Times are nanoseconds on the engine's clock."""

_MOST_ERRORS = 3
"""After this many ordinary exceptions, we give up waiting for an interrupted call's processes."""


class Notifier(Protocol):
    """Anything that can be waited for. It calls its listeners when it is worth looking again."""

    engine: Engine
    listeners: list[Callback]


class Waitable(Notifier, Protocol):
    """A run or a batch: something with processes that have to go if its caller is interrupted."""

    def interrupt(self, interruption: BaseException) -> None:
        """Ask for the processes to be stopped. A second call has them killed."""

    def until_stopped(self) -> Steps[None]:
        """After ``interrupt``, wait for the processes to be gone."""

    def conclude_later(self) -> None:
        """Arrange for the clean-up to finish, although nobody is going to wait for it."""


def drive(subject: Notifier, steps: Steps[T]) -> T:
    """Run the steps to their end, blocking this thread between them, and return their value."""
    wakeup = new_wakeup()
    # The supervisor may change the subject at any moment. We add our listener before the steps
    # first check anything, and a wakeup remembers a call that comes while we are not asleep. So a
    # change between a check and the sleep ends that sleep at once, and is never missed.
    subject.listeners.append(wakeup.notify)
    try:
        while True:
            until = next(steps)
            assert not isinstance(until, Readable)
            subject.engine.wait(wakeup, until)
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        subject.listeners.remove(wakeup.notify)
        steps.close()


def drive_to_the_end(subject: Waitable, steps: Steps[T]) -> T:
    """Like ``drive``, but stop the subject's processes if an exception interrupts the steps.

    The exception, such as a KeyboardInterrupt, is raised again only once the processes are gone.
    Each further exception during that wait is passed to the subject too, which then kills them.
    """
    try:
        # A run that ends early never yields, and so needs no wakeup. If the steps do yield,
        # ``drive`` resumes them at once, and they check again and say anew how long to wait.
        try:
            next(steps)
        except StopIteration as end:  # The outer ``try`` has to cover this clause too.
            return cast(T, end.value)
        return drive(subject, steps)
    except BaseException as first:
        interruptions = [first]
        steps.close()  # The exception may have come between their first step and ``drive``.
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
    """Record an exception that came during the clean-up, or raise it if waiting on is pointless.

    A coroutine that is being closed cannot wait at all. We also give up once ordinary errors keep
    coming. One may be from a signal handler, but more suggest that the wait itself is failing, and
    we would then loop for ever.
    """
    interruptions.append(again)
    errors = sum(isinstance(each, Exception) for each in interruptions)
    if isinstance(again, GeneratorExit) or errors >= _MOST_ERRORS:
        subject.conclude_later()
        raise again


class Turns:
    """A queue in which threads and tasks take turns, first come, first served.

    A lock would not do, since a task must not block on one. Whoever is at the front of the list has
    the turn. Threads race to join and leave, but each does so with one atomic list operation and
    removes only its own entry. So the front entry stays there until its owner leaves.
    """

    def __init__(self, engine: Engine, listeners: list[Callback]) -> None:
        """``listeners`` are called whenever a turn has ended."""
        self.engine = engine
        self.listeners = listeners
        self._queues: dict[int, list[tuple[int, object]]] = {}
        """The queue of each process, by pid. A forked child starts with an empty one, since the
        threads in its parent's queue do not exist there and would never leave."""

    @contextmanager
    def place(self) -> Iterator[Callable[[], bool]]:
        """Join the queue for a ``with`` block. Yield a function that says if our turn has come."""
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
        """Whether the present thread is already in the queue, waiting or having its turn."""
        me = threading.get_ident()
        return any(thread == me for thread, _ in self._queues.get(os.getpid(), []).copy())
