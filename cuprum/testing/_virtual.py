"""The engine of a simulated world, which has no supervisor thread and whose clock jumps.

The real supervisor's ``Loop`` is still used, but whoever is waiting for a run *turns* it, that is,
runs one iteration of it. When a turn finds nothing to do, the clock jumps to the next time at which
anything is due, so an hour's timeout passes at once.

Threads that block on a run hold a lock while they wait, so only one of them turns the loop at a
time. Among async callers, the first to wait becomes the *driver*, and turns the loop for all of
them. When the driver leaves, it wakes another waiter to take over.

The driver races with the other tasks on the event loop. If it moved the clock while one of them was
about to start a run or send input, that task would seem to have been late, and a timeout could fire
wrongly. So the driver first yields to the event loop ``_SETTLING_TURNS`` times, and moves the clock
only if nothing has happened meanwhile. If nothing is due at all, the driver *parks*: it sleeps
until another task wakes it.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable

from cuprum._core import events
from cuprum._engine.shared import Message
from cuprum._engine.supervisor import Loop, Supervised
from cuprum._engine.system import Data
from cuprum._host.threads import AsyncWakeup, LockWakeup, Wakeup
from cuprum.testing._system import SimulatedSystem

# How many turns of the event loop other tasks get, to reach a wait of their own, before time jumps.
_SETTLING_TURNS = 16


class _RecordingInbox(deque[Message]):
    """A run's inbox, which also keeps all the input that is ever put in it."""

    def __init__(self, messages: Iterable[Message]) -> None:
        super().__init__()
        self.history: list[Data] = []
        for message in messages:
            self.append(message)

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
        self._system = system
        self._lock = threading.RLock()
        self._waiters: dict[AsyncWakeup, int | None] = {}
        """Each task that is waiting, with the virtual time at which its wait ends, if it has
        one."""
        self._driver: AsyncWakeup | None = None
        self._parked = False
        self._activity = 0
        """Goes up whenever a task starts or stops waiting, or a message is posted to the loop. The
        driver compares it before and after yielding, to learn whether any other task has acted."""
        system.on_wake = self._note_activity

    def loop_for_new_run(self) -> Loop:
        self.loop.pid = os.getpid()  # A forked child goes on with its own copy of the world.
        return self.loop

    def admit(self, loop: Loop, run: Supervised) -> bool:
        loop.runs.add(run)
        shared = run.shared
        # Record input as the caller gives it. ``Call.stdin`` has to show all of it, even if the
        # script ends before any has reached the pipe.
        if shared.plan.policy.fed:
            inbox = shared.inbox = _RecordingInbox(shared.inbox)
            self._system.feeds[shared.plan.run_id] = inbox.history
        return True

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        """Turn the loop and move the clock until ``wakeup`` is notified or ``until`` has come."""
        with self._lock:
            while not wakeup.wait(0):
                if self._turn():
                    continue
                if until is not None and self.now() >= until:
                    return
                if not self._advance_clock([until]):
                    raise AssertionError(
                        "this would wait for ever: every simulated process is stuck, and no "
                        "timeout applies"
                    )

    async def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> None:
        """Wait as the driver if there is none, and otherwise sleep until this task is notified."""
        import anyio

        self._waiters[wakeup] = until
        self._note_activity()
        try:
            if self._driver is None:
                self._driver = wakeup
                await self._drive_for_all(wakeup, until)
                await anyio.lowlevel.checkpoint()
                wakeup.notified = False
            elif until is not None and self.now() >= until:
                await wakeup.wait(0)
            else:
                await wakeup.wait(None)
        finally:
            del self._waiters[wakeup]
            self._activity += 1
            if self._driver is wakeup:
                self._driver = None
            # Without a driver, the other waiters would sleep for ever. The one that we wake finds
            # its run unfinished and waits again, and so becomes the driver.
            if self._driver is None and self._waiters:
                next(iter(self._waiters)).notify()

    async def _drive_for_all(self, wakeup: AsyncWakeup, until: int | None) -> None:
        """Turn the loop and move the clock for all waiting tasks, until our own wait ends."""
        while not wakeup.notified:
            if self._turn():
                continue
            if until is not None and self.now() >= until:
                return
            if await self._others_are_waiting() and not self._advance_clock(
                list(self._waiters.values())
            ):
                # Nothing is due in virtual time, so wait for another task to act or to cancel us.
                self._parked = True
                try:
                    await wakeup.wait(None)
                finally:
                    self._parked = False
                return

    async def _others_are_waiting(self) -> bool:
        """Let the other tasks run, and return whether they all stayed idle.

        Any waiter whose time has come is woken first, since it has no real timer to wake it.
        """
        import anyio

        for other, until in self._waiters.items():
            if until is not None and self.now() >= until:
                other.notify()
        activity = self._activity
        for _ in range(_SETTLING_TURNS):
            await anyio.lowlevel.checkpoint()
            if self._activity != activity:
                return False
        return not any(other.notified for other in self._waiters)

    def _note_activity(self) -> None:
        """Record that something has happened, and wake the driver if it is parked."""
        self._activity += 1
        if self._parked and self._driver is not None:
            self._driver.notify()

    def _turn(self) -> bool:
        """Turn the loop once, and return whether anything happened."""
        with self._lock:
            timer = self.loop.next_timer()
            pending = bool(self.loop.inbox) or (timer is not None and timer <= self.now())
            try:
                self.loop.turn(0)
            except Exception as error:
                self.loop.end_by_force(error)
                return True
            return pending or self._system.busy

    def _advance_clock(self, wanted: list[int | None]) -> bool:
        """Move the clock to the earliest timer, end of a sleep, or time in ``wanted``.

        Return False if there is none, which means that everything is stuck.
        """
        with self._lock:
            times = [self.loop.next_timer(), self._system.next_wake(), *wanted]
            soonest = min((time for time in times if time is not None), default=None)
            if soonest is not None:
                self._system.clock.now = max(soonest, self.now())
            return soonest is not None

    def catch_up(self) -> None:
        """Do all that is due by now, for a caller that checks on a run without waiting for it."""
        self.pass_time(0)

    def pass_time(self, duration: int) -> None:
        self.wait(LockWakeup(), self.now() + duration)

    def shut_down(self) -> None:
        """Stop what still runs, as the interpreter's exit would."""
        runs = self.loop.runs.copy()
        for each in runs:
            each.shared.send(events.Stopped(self.now()))
        while self._turn() or (
            not all(each.shared.done for each in runs) and self._advance_clock([])
        ):
            pass
        self._system.close()
