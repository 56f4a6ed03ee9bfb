"""The engine of a simulated world, which has no supervisor thread and whose clock jumps.

The real supervisor's ``Loop`` is still used, but whoever is waiting for a run *turns* it, that is,
runs one iteration of it. When a turn finds nothing to do, the clock jumps to the next time at which
anything is due, so an hour's timeout passes at once.

Threads that block on a run hold a lock while they wait, so only one of them turns the loop at a
time.

Under ``World.run``, the event loop knows exactly when all its tasks are idle, so it turns our loop
for everyone (``_event_loops.py``), and tasks and other threads only sleep.

On any other event loop, the first task to wait becomes the *driver*, and turns our loop for all the
tasks. When the driver leaves, it wakes another waiter to take over. The driver races with the other
tasks. If it moved the clock while one of them was about to start a run or send input, that task
would seem to have been late, and a timeout could fire wrongly. So the driver first yields to the
event loop ``_SETTLING_TURNS`` times, and moves the clock only if nothing has happened meanwhile.
"""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import anyio

from cuprum._core import events
from cuprum._engine.launch import Launch
from cuprum._engine.loop import Loop, Supervised
from cuprum._engine.shared import Message
from cuprum._engine.system import Data
from cuprum._host.threads import AsyncWakeup, LockWakeup, Wakeup
from cuprum.testing._faults import Interrupt
from cuprum.testing._system import SimulatedSystem, SimulatedTree

# How many turns of the event loop other tasks get, to reach a wait of their own, before time jumps.
_SETTLING_TURNS = 16
PATIENCE = 5
"""For how many real seconds a world may be stuck, when we cannot be sure that it will stay so."""
_HANG = "this would wait for ever: every simulated process is stuck, and no timeout applies"
_ADVICE = f" within {PATIENCE} real seconds; under world.run, asyncio's and trio's take no time"


class _RecordingInbox(deque[Message]):
    """A run's inbox, which also keeps all the input that is ever put in it."""

    history: list[Data]

    def append(self, message: Message) -> None:
        if isinstance(message, bytes):
            self.history.append(message)
        super().append(message)


class VirtualEngine:
    """Implements the ``Engine`` of ``_engine/supervisor.py`` for a simulated world."""

    threaded = False

    def __init__(self, system: SimulatedSystem) -> None:
        # Searches, which the real supervisor gives to another thread, are made on the spot.
        self.loop = Loop(system, lambda task: task())
        self.now = system.now
        self.loop_thread: int | None = None
        """The thread that is in ``World.run``, if one is."""
        self.sleepers: dict[Wakeup, int | None] = {}
        """Under ``World.run``, the other threads that wait for a run and have seen all that has
        happened so far. Each has the virtual time at which its wait ends, if it has one."""
        self._waiters: dict[AsyncWakeup, int | None] = {}
        """The same for each task that is waiting, on any event loop."""
        self.system, self._dispatcher = system, system.dispatcher
        self._lock = threading.RLock()
        self._driver: AsyncWakeup | None = None
        self._activity = 0
        """Goes up whenever a task starts or stops waiting. The driver compares it before and after
        yielding, to learn whether any other task has acted."""

    def loop_for_new_run(self) -> Loop:
        self.loop.pid = os.getpid()  # A forked child goes on with its own copy of the world.
        return self.loop

    def admit(self, loop: Loop, launch: Launch, run: Supervised) -> bool:
        loop.runs[launch] = run
        shared = run.shared
        feed: list[Data] | None = None
        # Record input as the caller gives it. ``Call.stdin`` has to show all of it, even if the
        # script ends before any has reached the pipe.
        if shared.plan.policy.fed:
            shared.inbox = inbox = _RecordingInbox(shared.inbox)
            feed = inbox.history = [each for each in inbox if isinstance(each, bytes)]
        self.system.trees[shared.plan.run_id] = SimulatedTree(self.system, launch, feed)
        for index in shared.plan.policy.processes:
            self._dispatcher.ask(shared.plan.stages[index])
        return True

    # Waiting

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        """Turn the loop and move the clock until ``wakeup`` is notified or ``until`` has come."""
        if self.loop_thread not in (None, threading.get_ident()):
            return self._sleep(wakeup, until)
        with self._lock:
            while not wakeup.wait(0):
                if self.take_interrupt():
                    raise Interrupt
                if self.turn():
                    continue
                if until is not None and self.now() >= until:
                    return
                if not self._advance_clock([until]):
                    raise self.note_hang()

    def _sleep(self, wakeup: Wakeup, until: int | None) -> None:
        """Wait for ``World.run`` to do something, on its own thread."""
        # This races with a turn. With the lock, either we see its notification or it sees our
        # entry. Otherwise we could count as idle with a result waiting, and the clock would move
        # too soon.
        with self._lock:
            if wakeup.wait(0):
                return
            self.sleepers[wakeup] = until
        wakeup.wait(None)
        with self._lock:
            self.sleepers.pop(wakeup, None)

    async def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> None:
        """Sleep until this task is notified. If nobody else turns the loop, turn it meanwhile."""
        self._waiters[wakeup] = until
        self._activity += 1
        try:
            if self._driver is None and self.loop_thread is None:
                self._driver = wakeup
                await self._drive_for_all(wakeup)
            await wakeup.wait(None)
        finally:
            del self._waiters[wakeup]
            self._activity += 1
            if self._driver is wakeup:
                self._driver = None
            # Without a driver, the other waiters would sleep for ever. The one that we wake finds
            # its run unfinished and waits again, and so becomes the driver.
            if self._driver is None and self.loop_thread is None and self._waiters:
                next(iter(self._waiters)).notify()

    async def _drive_for_all(self, wakeup: AsyncWakeup) -> None:
        """Turn the loop and move the clock for all waiting tasks, until our own wait ends."""
        give_up_at = time.monotonic() + PATIENCE
        while not wakeup.notified:
            if self.take_interrupt():
                _interrupt_this_task()
                await anyio.lowlevel.checkpoint()
            elif self.turn() or not await self._others_are_waiting() or self.move_on():
                give_up_at = time.monotonic() + PATIENCE
            elif time.monotonic() > give_up_at:
                raise self.note_hang(_ADVICE)
            else:
                # Nothing is due in virtual time, but another task may yet act or cancel us.
                await anyio.sleep(0.001)

    async def _others_are_waiting(self) -> bool:
        """Let the other tasks run, and return whether they all stayed idle."""
        activity = self._activity
        for _ in range(_SETTLING_TURNS):
            await anyio.lowlevel.checkpoint()
            if self._activity != activity or self.loop.inbox:
                return False
        return not any(other.notified for other in self._waiters)

    def take_interrupt(self) -> bool:
        """Whether an ``"interrupt"`` fault is due. Whoever is told so has to carry it out."""
        if is_due := self._dispatcher.interrupting.is_set():
            self._dispatcher.interrupting.clear()
        return is_due

    def note_hang(self, advice: str = "") -> AssertionError:
        """Make the error for a wait that can never end, and keep it for the world's end."""
        error = AssertionError(_HANG + advice)
        self._dispatcher.failures.append(error)
        return error

    # Moving the world

    def turn(self) -> bool:
        """Turn the loop once, and return whether anything happened."""
        with self._lock:
            timer = self.loop.next_timer()
            pending = bool(self.loop.inbox) or (timer is not None and timer <= self.now())
            try:
                self.loop.turn(0)
            except Exception as error:
                self.loop.end_by_force(error)
                pending = True
            while (pending or self.system.busy) and self.sleepers:
                self.sleepers.popitem()[0].notify()
            return pending or self.system.busy

    def move_on(self, latest: int | None = None) -> bool:
        """Once all is idle, wake the waiters whose time has come, or else move the clock.

        It goes no further than ``latest``. Return False if nothing is ever due.
        """
        with self._lock:
            waits: list[tuple[Wakeup | AsyncWakeup, int | None]]
            waits = [*self._waiters.items(), *self.sleepers.items()]
            for wakeup, until in waits:
                if until is not None and until <= self.now():
                    wakeup.notify()
            return self._advance_clock([latest, *(until for _, until in waits)])

    def next_due(self, wanted: Iterable[int | None] = ()) -> int | None:
        """The time of the earliest timer, end of a sleep, or time in ``wanted``, if any."""
        wakes = [each.wakes_at for each in self.system.processes if each.alive]
        times = [self.loop.next_timer(), *wakes, *wanted]
        return min((each for each in times if each is not None), default=None)

    def _advance_clock(self, wanted: list[int | None]) -> bool:
        if (soonest := self.next_due(wanted)) is not None:
            self.system.time = max(soonest, self.now())
        return soonest is not None

    def catch_up(self) -> None:
        """Do all that is due by now, for a caller that checks on a run without waiting for it."""
        while self.turn():
            pass

    def pass_time(self, duration: int) -> None:
        until = self.now() + duration
        while self.now() < until:
            self.wait(LockWakeup(), until)
        self.catch_up()

    def shut_down(self) -> None:
        """Stop what still runs, as the interpreter's exit would."""
        runs = self.loop.runs.copy().values()
        for each in runs:
            each.shared.send(events.Stopped(self.now()))
        with self._lock:
            self.catch_up()
            while not all(each.shared.done for each in runs) and self._advance_clock([]):
                self.catch_up()
        self.system.close()


def _interrupt_this_task() -> object:
    """Cancel the present asyncio task. trio cannot cancel a task, so there act as Ctrl-C."""
    with suppress(RuntimeError):
        if (task := asyncio.current_task()) is not None:
            return task.cancel()
    raise Interrupt
