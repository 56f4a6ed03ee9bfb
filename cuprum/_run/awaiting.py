"""The async front end, on anyio. It is imported by the first async call, before any spawn."""

import math
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from heapq import heappop, heappush
from itertools import count

import anyio
from anyio import CancelScope, Event, get_current_task
from anyio.lowlevel import RunVar, checkpoint, checkpoint_if_cancelled

from cuprum._core.verdict import winning_interruption
from cuprum._host import event_loops, native
from cuprum._host.threads import AsyncWakeup
from cuprum._results.result import Result
from cuprum._run.invocation import Invocation
from cuprum._run.waiting import Notifier, Steps, T, Waitable, note_interruption
from cuprum._system.engines import current_engine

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
        if (chosen := winning_interruption(interruptions)) is first:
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


async def complete(call: Invocation) -> Result:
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


# Lets an event loop turn while many of its tasks are starting runs.
#
# A spawn blocks the loop for a millisecond or so. When a thousand calls are gathered, the loop
# would make them all before it did anything else, and a run that had timed out meanwhile could not
# return. So once launches have followed each other for a while, the rest queue up and go one to a
# turn.
#
# A call's timeout begins when its turn comes, just as it would have begun when the loop got to it.
# Those with the shortest timeouts go first, since their callers are the least able to wait.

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
