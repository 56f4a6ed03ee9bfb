"""Serves a live run's sinks, callbacks and observers while its caller is busy elsewhere."""

import threading
import time
from contextvars import copy_context
from functools import partial

from cuprum._engine.system import Callback
from cuprum._engine.wakeup import Wakeup, event_loop_caller
from cuprum._run.handle import RunHandle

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


class CallbackThread:
    def __init__(self, handle: RunHandle, caller: Presence | None) -> None:
        self._handle = handle
        self._caller = caller
        self._dismissed = Wakeup()
        self._thread = start_thread("cuprum-delivery", self._serve)

    def _serve(self) -> None:
        handle, wakeup = self._handle, Wakeup()
        handle.job.listeners.append(wakeup.notify)
        while handle.result is None:
            if self._caller:
                self._dismissed.wait(_STAND_IN_AFTER / 2)
                continue
            again = handle.poll()
            if handle.result is None:
                handle.engine.wait(wakeup, again)

    def join(self) -> None:
        """Once the run has its result."""
        self._dismissed.notify()
        self._thread.join(1)


def serve_on_event_loop(handle: RunHandle) -> None:
    """By callbacks: a task would need a task group around the caller's block."""
    call_soon, context = event_loop_caller(), copy_context()
    scheduled = False

    def notify() -> None:
        nonlocal scheduled
        if not scheduled:
            scheduled = True
            call_soon(partial(context.run, serve))

    def serve() -> None:
        nonlocal scheduled
        scheduled = False
        if handle.poll() is not None:
            notify()

    handle.job.listeners.append(notify)
    notify()


def serve_in_simulation(handle: RunHandle) -> None:
    def serve() -> None:
        if (again := handle.poll()) is not None:
            handle.engine.loop.call_at(again + 1, serve)

    handle.job.listeners.append(partial(handle.engine.post, serve))
    handle.engine.post(serve)


def conclude_when_done(handle: RunHandle) -> None:
    """For a run that nobody may ever wait for. It costs a thread only for a moment, at the end."""
    if not handle.engine.threaded:
        serve_in_simulation(handle)
        return
    job, context, unstarted = handle.job, copy_context(), threading.Lock()

    def notify() -> None:
        if job.done and handle.result is None and unstarted.acquire(blocking=False):
            context.run(CallbackThread, handle, None)

    job.listeners.append(notify)
    notify()
