"""The async front end, on anyio. It is imported by the first async call, before any spawn."""

import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio
from anyio import CancelScope, Event, get_current_task
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from cuprum._host import event_loops
from cuprum._host.wakeup import AsyncWakeup
from cuprum._results.result import Result
from cuprum._run.call import Call
from cuprum._run.waiting import Notifier, Steps, T, Waitable, note_interruption, pick_exception

__all__ = [
    "Task",
    "checkpoint",
    "checkpoint_if_cancelled",
    "complete",
    "drive",
    "drive_to_the_end",
    "identity",
    "move_on_after",
]

_LONGEST_TASK_EXIT = 1


@contextmanager
def move_on_after(seconds: float | None, shield: bool = False) -> Iterator[CancelScope]:
    """Use this in place of anyio's own.

    Before 4.16, that swallows a ``Task.cancel()`` which comes in the same turn of the loop as its
    deadline, since asyncio delivers the two as one exception. The task's count still has it.
    """
    before = event_loops.cancellation_count()
    with anyio.move_on_after(seconds, shield) as scope:
        yield scope
    if scope.cancelled_caught and event_loops.cancellation_count() > before:
        raise anyio.get_cancelled_exc_class()


class TaskWakeup:
    """What one task waits on. Any thread may notify it."""

    def __init__(self) -> None:
        self.notified = False
        self._schedule = event_loops.scheduler()
        self._event: Event | None = None

    def notify(self) -> None:
        if not self.notified:
            self.notified = True
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self._schedule(self._wake)

    def _wake(self) -> None:
        if self._event is not None:
            self._event.set()

    async def wait(self, seconds: float | None) -> None:
        if self.notified or (seconds is not None and seconds <= 0):
            await checkpoint()
        elif seconds is None:
            self._event = Event()
            await self._event.wait()
        else:
            self._event = Event()
            with move_on_after(seconds):
                await self._event.wait()
        self.notified = False


async def drive(subject: Notifier, steps: Steps[T]) -> T:
    wakeup = TaskWakeup()
    subject.listeners.append(wakeup.notify)
    try:
        while True:
            await subject.engine.wait_async(wakeup, next(steps))
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        subject.listeners.remove(wakeup.notify)
        steps.close()


async def drive_to_the_end(
    subject: Waitable, steps: Steps[T], tasks: "Sequence[Task]" = (), *, shielded: bool = False
) -> T:
    """Whatever interrupts the steps is raised only once their processes and ``tasks`` are gone.

    A native ``Task.cancel()`` breaks through the shield, and counts as a second interruption.
    """
    try:
        return await _drive_and_stop(subject, steps, tasks, shielded)
    except GeneratorExit as closing:
        subject.interrupt(closing)
        subject.conclude_later()
        raise
    except BaseException as first:
        interruptions = [first]
        while True:
            try:
                subject.interrupt(interruptions[-1])
                await _drive_and_stop(subject, subject.until_stopped(), tasks, True)
                break
            except BaseException as again:
                note_interruption(subject, interruptions, again)
        if (chosen := pick_exception(interruptions)) is first:
            raise
        raise chosen from None


async def _drive_and_stop(
    subject: Waitable, steps: Steps[T], tasks: "Sequence[Task]", shielded: bool
) -> T:
    shield = CancelScope(shield=True)
    try:
        if shielded:
            shield.__enter__()
        value = await drive(subject, steps)
        for task in tasks:
            await task.stop()
        return value
    finally:
        # A coroutine that is being thrown away has no task, and its scopes have gone with that.
        if shielded and not isinstance(sys.exception(), GeneratorExit):
            with suppress(RuntimeError):  # It was interrupted before it had entered.
                shield.__exit__(None, None, None)


async def complete(call: Call) -> Result:
    feeder = call.async_feeder
    tasks = [] if feeder is None else [Task(feeder.feed_in_this_task)]
    try:
        await drive_to_the_end(call, call.from_start_to_result(), tasks)
    finally:
        for task in tasks:
            task.cancel()
    return call.checked_result()


def identity() -> tuple[int, int]:
    """The present thread and task."""
    return threading.get_ident(), get_current_task().id


class Task:
    """Work that goes on beside the caller's, on its event loop, until it is stopped."""

    def __init__(self, work: Callable[[AsyncWakeup], Awaitable[None]]) -> None:
        self._work = work
        self._scope = CancelScope()
        self._over = Event()
        self._task = event_loops.start_task(self._main)

    async def _main(self) -> None:
        try:
            with self._scope:
                await self._work(TaskWakeup())
        finally:
            self._over.set()

    def cancel(self) -> None:
        self._scope.cancel()

    async def stop(self) -> None:
        self.cancel()
        with move_on_after(_LONGEST_TASK_EXIT, shield=True):
            await self._over.wait()
