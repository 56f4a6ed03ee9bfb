"""Each operation is written once, as a generator of waits. This is the driver that blocks on them.

``awaiting.py`` has the one that awaits them.
"""

from collections.abc import Generator
from typing import Protocol, TypeAlias, TypeVar

from cuprum._engine.supervisor import Engine
from cuprum._engine.system import Callback
from cuprum._host.interrupts import is_interruption
from cuprum._host.wakeup import new_wakeup

T = TypeVar("T")
Steps: TypeAlias = Generator[int | None, None, T]
"""Yields the time by which to resume, if nothing wakes it sooner."""


class Notifier(Protocol):
    """Anything that can be waited for. It calls its listeners when it is worth looking again."""

    engine: Engine
    listeners: list[Callback]


class Waitable(Notifier, Protocol):
    """A run or a batch, on the caller's side."""

    def interrupt(self, interruption: BaseException) -> None: ...

    def conclusion(self) -> Steps[None]: ...

    def conclude_later(self) -> None:
        """Nobody is going to wait for it."""


def drive(subject: Notifier, steps: Steps[T]) -> T:
    wakeup = new_wakeup()
    try:
        subject.listeners.append(wakeup.notify)
        while True:
            subject.engine.wait(wakeup, next(steps))
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        if wakeup.notify in subject.listeners:
            subject.listeners.remove(wakeup.notify)
        steps.close()


def drive_to_the_end(subject: Waitable, steps: Steps[T]) -> T:
    """Whatever interrupts the steps is raised only once their processes are gone."""
    try:
        return drive(subject, steps)
    except BaseException as first:
        raised = latest = first
        while True:
            try:
                subject.interrupt(latest)
                drive(subject, subject.conclusion())
                break
            except BaseException as again:
                raised, latest = prevailing(subject, raised, again), again
        if raised is first:
            raise
        raise raised from None


def prevailing(subject: Waitable, raised: BaseException, again: BaseException) -> BaseException:
    """Which of two exceptions to raise in the end. It raises the second at once if that means that
    we cannot wait: the coroutine is being thrown away, or the waiting itself fails."""
    if isinstance(again, GeneratorExit) or not is_interruption(again):
        subject.conclude_later()
        raise again
    return again if isinstance(again, KeyboardInterrupt | SystemExit) else raised
