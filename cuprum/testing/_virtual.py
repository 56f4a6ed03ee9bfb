"""An Engine with no thread: whoever waits turns the loop, and time jumps when nothing is to do."""

import os
import threading
from collections import deque
from collections.abc import Iterable

from cuprum._core import events
from cuprum._engine.loop import Loop, Supervised
from cuprum._engine.shared import Message, Send
from cuprum._engine.system import Data
from cuprum._host.wakeup import AsyncWakeup, LockWakeup, Wakeup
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
        if isinstance(message, bytes | Send):
            self.history.append(message if isinstance(message, bytes) else message.data)
        super().append(message)


class VirtualEngine:
    """The Engine of a simulated world. Threads that wait on it take turns."""

    threaded = False

    def __init__(self, system: SimulatedSystem) -> None:
        self.loop = Loop(system, lambda task: task())
        self.now = system.now
        self._system = system
        self._lock = threading.RLock()
        self._waiters: dict[AsyncWakeup, int | None] = {}
        self._turner: AsyncWakeup | None = None
        self._parked = False
        self._activity = 0
        system.on_wake = self._stir

    def loop_for_new_run(self) -> Loop:
        self.loop.pid = os.getpid()  # A forked child goes on with its own copy of the world.
        return self.loop

    def admit(self, loop: Loop, run: Supervised) -> bool:
        loop.runs.add(run)
        shared = run.shared
        if shared.plan.policy.fed:  # A script may end before any of it has reached the pipe.
            inbox = shared.inbox = _RecordingInbox(shared.inbox)
            self._system.feeds[shared.plan.run_id] = inbox.history
        return True

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        with self._lock:
            while not wakeup.wait(0):
                if self._turn():
                    continue
                if until is not None and self.now() >= until:
                    return
                if not self._jump([until]):
                    raise AssertionError(
                        "this would wait for ever: every simulated process is stuck, and no "
                        "timeout applies"
                    )

    async def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> None:
        import anyio

        self._waiters[wakeup] = until
        self._stir()
        try:
            if self._turner is None:
                self._turner = wakeup
                await self._turn_for_all(wakeup, until)
                await anyio.lowlevel.checkpoint()
                wakeup.notified = False
            elif until is not None and self.now() >= until:
                await wakeup.wait(0)
            else:
                await wakeup.wait(None)
        finally:
            del self._waiters[wakeup]
            self._activity += 1
            if self._turner is wakeup:
                self._turner = None
            if self._turner is None and self._waiters:
                next(iter(self._waiters)).notify()

    async def _turn_for_all(self, wakeup: AsyncWakeup, until: int | None) -> None:
        while not wakeup.notified:
            if self._turn():
                continue
            if until is not None and self.now() >= until:
                return
            if await self._others_are_waiting() and not self._jump(list(self._waiters.values())):
                self._parked = True  # Only the real world can help: a cancellation, or more input.
                try:
                    await wakeup.wait(None)
                finally:
                    self._parked = False
                return

    async def _others_are_waiting(self) -> bool:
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

    def _stir(self) -> None:
        self._activity += 1
        if self._parked and self._turner is not None:
            self._turner.notify()

    def _turn(self) -> bool:
        """Whether anything happened."""
        with self._lock:
            timer = self.loop.next_timer()
            pending = bool(self.loop.inbox) or (timer is not None and timer <= self.now())
            try:
                self.loop.turn(0)
            except Exception as error:
                self.loop.end_by_force(error)
                return True
            return pending or self._system.busy

    def _jump(self, wanted: list[int | None]) -> bool:
        with self._lock:
            times = [self.loop.next_timer(), self._system.next_wake(), *wanted]
            soonest = min((time for time in times if time is not None), default=None)
            if soonest is not None:
                self._system.clock.now = max(soonest, self.now())
            return soonest is not None

    def catch_up(self) -> None:
        self.pass_time(0)

    def pass_time(self, duration: int) -> None:
        self.wait(LockWakeup(), self.now() + duration)

    def shut_down(self) -> None:
        """Stop what still runs, as the interpreter's exit would."""
        runs = self.loop.runs.copy()
        for each in runs:
            each.shared.send(events.Stopped(self.now()))
        while self._turn() or (not all(each.shared.done for each in runs) and self._jump([])):
            pass
        self._system.close()
