"""Serves a live run's sinks, callbacks and observers while its caller is busy elsewhere."""

import threading
import time
from contextvars import copy_context
from functools import partial

from cuprum._engine.system import Callback
from cuprum._engine.wakeup import Bell, event_loop_caller
from cuprum._run.handle import Attendant

_STAND_IN_AFTER = 0.1


def start_thread(name: str, target: Callback) -> threading.Thread:
    thread = threading.Thread(target=copy_context().run, args=(target,), name=name, daemon=True)
    thread.start()
    return thread


class Presence:
    """Whether the caller is waiting on its process, and so doing the deliveries itself."""

    def __init__(self) -> None:
        self._waits: list[None] = []
        self._left_at = time.monotonic()

    def __enter__(self) -> None:
        self._waits.append(None)

    def __exit__(self, *exception: object) -> None:
        self._left_at = time.monotonic()
        self._waits.pop()

    def __bool__(self) -> bool:
        return bool(self._waits) or time.monotonic() - self._left_at < _STAND_IN_AFTER


class ThreadCourier:
    def __init__(self, attendant: Attendant, caller: Presence | None) -> None:
        self._attendant = attendant
        self._caller = caller
        self._dismissed = Bell()
        self._thread = start_thread("cuprum-delivery", self._serve)

    def _serve(self) -> None:
        attendant, bell = self._attendant, Bell()
        attendant.job.listeners.append(bell.ring)
        while attendant.result is None:
            if self._caller:
                self._dismissed.wait(_STAND_IN_AFTER / 2)
                continue
            again = attendant.pump()
            if attendant.result is None:
                attendant.engine.wait(bell, again)

    def join(self) -> None:
        """Once the run has its result."""
        self._dismissed.ring()
        self._thread.join(1)


def serve_on_event_loop(attendant: Attendant) -> None:
    """By callbacks: a task would need a task group around the caller's block."""
    call_soon, context = event_loop_caller(), copy_context()
    scheduled = False

    def ring() -> None:
        nonlocal scheduled
        if not scheduled:
            scheduled = True
            call_soon(partial(context.run, serve))

    def serve() -> None:
        nonlocal scheduled
        scheduled = False
        if attendant.pump() is not None:
            ring()

    attendant.job.listeners.append(ring)
    ring()


def serve_in_simulation(attendant: Attendant) -> None:
    def serve() -> None:
        if (again := attendant.pump()) is not None:
            attendant.engine.loop.call_at(again + 1, serve)

    attendant.job.listeners.append(partial(attendant.engine.post, serve))
    attendant.engine.post(serve)


def conclude_when_done(attendant: Attendant) -> None:
    """For a run that nobody may ever wait for. It costs a thread only for a moment, at the end."""
    if not attendant.engine.threaded:
        serve_in_simulation(attendant)
        return
    job, context, unstarted = attendant.job, copy_context(), threading.Lock()

    def ring() -> None:
        if job.done and attendant.result is None and unstarted.acquire(blocking=False):
            context.run(ThreadCourier, attendant, None)

    job.listeners.append(ring)
    ring()
