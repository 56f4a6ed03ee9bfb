"""How the engine wakes a waiting caller. Ringing never blocks, and is safe from any thread."""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_Call: TypeAlias = Callable[[], None]

# Python handles Ctrl-C between waits, and it does not always end one: not on Windows, not if it
# comes just before the wait begins, and not if the system hands it to another thread.
_LONGEST_WAIT = 0.1


class Wakeup:
    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def notify(self) -> None:
        if self._silence.locked():
            try:
                self._silence.release()
            except RuntimeError:
                return  # Another thread rang first.

    def wait(self, seconds: float | None) -> bool:
        """Whether it rang. It may return early."""
        seconds = _LONGEST_WAIT if seconds is None else min(max(seconds, 0), _LONGEST_WAIT)
        return self._silence.acquire(True, seconds)


class AsyncWakeup:
    def __init__(self) -> None:
        self.notified = False
        self._asyncio, self._schedule = _present_event_loop()
        self._wake: Callable[[], object] | None = None

    def notify(self) -> None:
        if not self.notified:
            self.notified = True
            _call_soon(self._schedule, self._answer)

    def _answer(self) -> None:
        wake, self._wake = self._wake, None
        if wake is not None:
            wake()

    async def wait(self, seconds: float | None) -> None:
        if seconds is None and not self.notified and self._asyncio is not None:
            # The wait of every plain run. anyio's Event would add a tenth to the cost of a spawn.
            future = self._asyncio.create_future()
            self._wake = lambda: None if future.done() else future.set_result(None)
            await future
        else:
            import anyio

            if self.notified or (seconds is not None and seconds <= 0):
                await anyio.lowlevel.checkpoint()
            else:
                event = anyio.Event()
                self._wake = event.set
                with anyio.move_on_after(seconds):
                    await event.wait()
        self.notified = False


def event_loop_caller() -> Callable[[_Call], None]:
    """A way to schedule a call on the present event loop from any thread."""
    _, schedule = _present_event_loop()
    return partial(_call_soon, schedule)


def _call_soon(schedule: Callable[[_Call], object], callback: _Call) -> None:
    try:
        schedule(callback)
    except RuntimeError:
        return  # The loop has closed, so nobody is waiting.


def _present_event_loop() -> "tuple[AbstractEventLoop | None, Callable[[_Call], object]]":
    """asyncio's loop, if that is what runs, and how another thread schedules a call.

    anyio's own way waits for the call to be made, which the supervisor must never do.
    """
    if in_trio():
        return None, sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon
    import asyncio

    loop = asyncio.get_running_loop()
    return loop, loop.call_soon_threadsafe


def in_trio() -> bool:
    if "trio" not in sys.modules:
        return False
    try:
        sys.modules["trio"].lowlevel.current_task()
    except (RuntimeError, AttributeError):  # The latter while another thread is importing it.
        return False
    return True
