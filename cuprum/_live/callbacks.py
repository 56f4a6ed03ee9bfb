"""The home of a live run, where its sinks, callbacks and observers run while the caller is busy.

For ``with start`` and ``detach`` that is a thread of its own. For ``async with`` it is the event
loop, on which a task looks after the run.
"""

import threading

from cuprum._host.threads import start_thread
from cuprum._host.wakeup import AsyncWakeup, new_wakeup
from cuprum._run.handle import RunHandle
from cuprum._run.waiting import drive

_HEAD_START = 100_000_000
_NOBODY = -1


class CallbackThread:
    """The caller makes it, starts it and joins it."""

    def __init__(self, handle: RunHandle) -> None:
        self.thread: threading.Thread | None = None
        self._handle = handle
        self._home: dict[str, int | None] = {}

    def start(self) -> None:
        self._handle.home = _NOBODY
        self.thread = start_thread("cuprum-callbacks", self._serve)
        self.move_in(self.thread.ident)  # At once, since a finalizer there may wait for the run.

    def move_in(self, thread: int | None) -> bool:
        """Make that thread the home, unless another has got there first.

        A caller that is interrupted in ``start`` cannot tell whether the thread will ever run.
        """
        self._handle.home = self._home.setdefault("thread", thread)
        return self._handle.home == thread

    def _serve(self) -> None:
        handle, wakeup = self._handle, new_wakeup()
        # A callback may use the Process, so let the caller get it first: until it waits on it, or
        # for a moment.
        until = handle.engine.now() + _HEAD_START
        while not handle.is_waited_for and handle.engine.now() < until:
            wakeup.wait(0.001)
        if self.move_in(threading.get_ident()):
            drive(handle, handle.until(bool))


async def serve_on_event_loop(handle: RunHandle, wakeup: AsyncWakeup) -> None:
    """It waits in real time even in a simulation, whose own waits would let time pass."""
    handle.listeners.append(wakeup.notify)
    while True:
        again = handle.poll()
        if handle.result is not None:
            return
        await wakeup.wait(None if again is None else (again - handle.engine.now()) / 1e9)
