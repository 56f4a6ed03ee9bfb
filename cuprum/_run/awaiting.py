"""Waiting in a task, on asyncio or trio. This is the async counterpart of ``waiting.py``.

It drives the same generators of steps, but awaits where that file blocks. It also has ``Task``, for
work that goes on beside the caller's, and a queue that keeps many launches from stalling an event
loop.

Importing anyio is slow, so this module is imported only by the first async call, before any spawn.
"""

import math
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from heapq import heappop, heappush
from itertools import count

import anyio
from anyio import CancelScope, Event, get_current_task
from anyio.lowlevel import RunVar
from anyio.lowlevel import checkpoint as checkpoint
from anyio.lowlevel import checkpoint_if_cancelled as checkpoint_if_cancelled

from cuprum._core.verdict import winning_interruption
from cuprum._host import event_loops, native
from cuprum._host.threads import AsyncWakeup, Callback, do_nothing
from cuprum._results.result import Result
from cuprum._run.invocation import Invocation
from cuprum._run.waiting import Notifier, Readable, Steps, T, Waitable, note_interruption
from cuprum._system.engines import current_engine

_LONGEST_TASK_EXIT = 1
"""How many seconds we wait for a cancelled ``Task``. The user's code in it may refuse to end."""


@contextmanager
def move_on_after(seconds: float | None, shield: bool = False) -> Iterator[CancelScope]:
    """``anyio.move_on_after``, but it never loses a cancellation. Always use this one.

    Before version 4.16, anyio swallows a ``Task.cancel()`` that comes in the same turn of the loop
    as the deadline, since asyncio delivers the two as one exception. The task's count of
    cancellations still shows it, so we raise it again.
    """
    before = event_loops.cancellation_count()
    with anyio.move_on_after(seconds, shield) as scope:
        yield scope
    if scope.cancelled_caught and event_loops.cancellation_count() > before:
        raise anyio.get_cancelled_exc_class()


class TaskWakeup:
    """What one task sleeps on. Any thread may wake the task by calling ``notify``.

    ``notify`` races with ``wait`` without a lock. It sets ``notified`` first and then schedules
    ``_wake`` on the loop. So either ``wait`` sees the flag and does not sleep, or ``_wake`` runs
    after ``wait`` has set ``_end_sleep``, since there is no ``await`` between that test and this.

    While the flag is set, further calls of ``notify`` do nothing. None is lost by that, because
    ``wait`` clears the flag before the task checks again on what it is waiting for.
    """

    def __init__(self) -> None:
        self.notified = False
        self._schedule = event_loops.scheduler()
        self._loop = event_loops.asyncio_loop()
        self._end_sleep: Callback = do_nothing

    def notify(self) -> None:
        if not self.notified:
            self.notified = True
            with suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
                self._schedule(self._wake)

    def _wake(self) -> None:
        self._end_sleep()

    async def wait(self, seconds: float | None, descriptor: int | None = None) -> None:
        """Sleep until notified, or for ``seconds``. Always give the loop's other tasks a turn.

        With a ``descriptor``, the sleep ends when that is readable, and may not end if notified.
        """
        if self.notified or (seconds is not None and seconds <= 0):
            await checkpoint()
        elif self._loop is not None:
            await self._sleep_on_asyncio(seconds, descriptor)
        else:
            self._end_sleep = (event := Event()).set
            with nullcontext() if seconds is None else move_on_after(seconds):
                await (event.wait() if descriptor is None else anyio.wait_readable(descriptor))
        self.notified = False

    async def _sleep_on_asyncio(self, seconds: float | None, descriptor: int | None) -> None:
        """The same sleep without anyio's cancel scope, whose cost shows in a crowd of runs."""
        loop, future = self._loop, self._loop.create_future()
        self._end_sleep = end = lambda: future.done() or future.set_result(None)
        timer = None if seconds is None else loop.call_later(seconds, end)
        try:
            if descriptor is not None:
                loop.add_reader(descriptor, end)
            await future
        finally:
            if timer is not None:
                timer.cancel()
            if descriptor is not None:
                loop.remove_reader(descriptor)


async def drive(subject: Notifier, steps: Steps[T]) -> T:
    """Run the steps to their end, awaiting between them. See ``waiting.drive``."""
    wakeup = TaskWakeup()
    subject.listeners.append(wakeup.notify)
    try:
        while True:
            if isinstance(wait := next(steps), Readable):
                await wakeup.wait((wait.until - subject.engine.now()) / 1e9, wait.descriptor)
            else:
                await subject.engine.wait_async(wakeup, wait)
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        subject.listeners.remove(wakeup.notify)
        steps.close()


async def drive_to_the_end(
    subject: Waitable, steps: Steps[T], tasks: "Sequence[Task]" = (), *, shielded: bool = False
) -> T:
    """Like ``drive``, but stop the subject's processes if the task is cancelled or interrupted.

    The exception is raised again only once the processes and the helper ``tasks`` are gone. That
    wait is shielded from cancellation, and with ``shielded`` so are the steps themselves. asyncio's
    own ``Task.cancel()`` breaks through anyio's shield, and counts as a second interruption.
    """
    try:
        return await _drive_and_stop(subject, steps, tasks, shielded)
    except GeneratorExit as closing:
        # The coroutine is being closed, and may not await any more.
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
    """Drive the steps and then stop the helper tasks, inside a shield if ``shielded``."""
    shield = CancelScope(shield=True) if shielded else None
    try:
        if shield is not None:
            shield.__enter__()
        value = await drive(subject, steps)
        for task in tasks:
            await task.stop()
        return value
    except GeneratorExit:
        # A coroutine that the garbage collector is closing no longer runs in its task, and anyio
        # cannot leave a cancel scope from outside that task. This is why we do not use ``with``.
        shield = None
        raise
    finally:
        if shield is not None:
            with suppress(RuntimeError):  # It was interrupted before it had entered.
                shield.__exit__(None, None, None)


async def complete(call: Invocation) -> Result:
    """Start the call and await its end. Return its result, or raise its error."""
    await drive_to_the_end(call, call.from_start_to_result())
    return call.checked_result()


def identity() -> tuple[int, int]:
    """The ids of the present thread and task, which together tell one async caller from another."""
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
        """Cancel the work, and wait a short while for it to end."""
        self.cancel()
        with move_on_after(_LONGEST_TASK_EXIT, shield=True):
            await self._over.wait()


# Keeping an event loop responsive while many of its tasks start runs
#
# A spawn blocks the loop for a millisecond or so. When a thousand calls are gathered, the loop
# would make all those spawns before it did anything else, and a run that had timed out meanwhile
# could not return. Launches that follow each other closely are called a *burst*. Once a burst has
# lasted a while, the remaining calls queue up, and one of them launches in each turn of the loop.
#
# A call's timeout begins when it leaves the queue, just as it would have begun when the loop got to
# it. Calls with the shortest timeouts go first, since their callers are the least able to wait.

_LONGEST_BURST = 0.02
"""How many seconds a burst may last before further launches have to queue."""
_LONGEST_GAP = 0.01
"""Launches that begin within so many seconds of each other are one burst."""


class _LaunchQueue:
    """The calls that are waiting to launch on one event loop. Only that loop's thread uses it."""

    def __init__(self) -> None:
        self._burst_began = self._latest = -math.inf
        self._waiting: list[tuple[float, int, Event]] = []
        """A heap of each call's timeout, its arrival number, and the event that lets it launch."""
        self._arrivals = count()

    async def wait_for_turn(self, timeout: int | None) -> None:
        """Return when the caller may launch: at once, unless a burst has lasted too long."""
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
            # The task may have been cancelled just after it was woken.
            await checkpoint_if_cancelled()
        finally:
            # A set event marks the entry for removal, also if its task was cancelled in the queue.
            turn.set()
            self._wake_next()

    def _wake_next(self) -> None:
        """Remove the finished entries, and wake the call that is then at the front.

        That call resumes in the loop's next turn, and so after the launch that our own task is
        about to make.
        """
        while self._waiting and self._waiting[0][2].is_set():
            heappop(self._waiting)
        if self._waiting:
            self._waiting[0][2].set()
        else:
            self._burst_began = self._latest = native.time.monotonic()


_queues: RunVar[_LaunchQueue] = RunVar("cuprum_launch_queue")


async def wait_for_turn(timeout: int | None) -> None:
    """Wait until this task may launch a run that has that ``timeout``.

    If the task has been cancelled, this raises, so that the task starts nothing.
    """
    if not current_engine().threaded:  # A simulated launch takes no time, real or virtual.
        return await checkpoint_if_cancelled()
    if (queue := _queues.get(None)) is None:
        _queues.set(queue := _LaunchQueue())
    await queue.wait_for_turn(timeout)
