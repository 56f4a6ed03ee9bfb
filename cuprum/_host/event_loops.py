"""What anyio does not offer: telling whether a loop runs, and reaching it without a wait.

A program that has not imported trio or asyncio is not running it, so neither is imported here.
"""

import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from cuprum._host import native

_LONGEST_LOCK_WAIT = 0.02


def in_task() -> bool:
    with suppress(KeyError, RuntimeError, AttributeError):
        return _in_trio() or sys.modules["asyncio"].current_task() is not None
    return False


def scheduler() -> Callable[[Callable[[], None]], object]:
    """How another thread has the present loop make a call. It raises RuntimeError once that has
    closed. anyio's own way waits for the call to be made, which the supervisor must never do."""
    schedule: Callable[[Callable[[], None]], object] = (
        partial(_schedule_on_trio, sys.modules["trio"].lowlevel.current_trio_token())
        if _in_trio()
        else sys.modules["asyncio"].get_running_loop().call_soon_threadsafe
    )
    return schedule


def _schedule_on_trio(token: Any, callback: Callable[[], None]) -> None:
    """``run_sync_soon`` takes a lock. Its holder may be inside a signal handler or a finalizer that
    is waiting for the supervisor, so a long wait for that lock is left to another thread."""

    def schedule_when_free() -> None:
        with suppress(RuntimeError):  # The loop has closed meanwhile.
            token.run_sync_soon(callback)

    lock = getattr(getattr(token, "_reentry_queue", None), "lock", None)
    # Nobody waits for the main thread, and there a handler's exception could leave the lock held.
    if lock is None or threading.get_ident() == threading.main_thread().ident:
        token.run_sync_soon(callback)
    elif lock.acquire(timeout=_LONGEST_LOCK_WAIT):
        try:
            token.run_sync_soon(callback)
        finally:
            lock.release()
    else:
        try:
            native.thread.start_new_thread(schedule_when_free, ())
        except RuntimeError:  # No thread can be had, and the task must still be woken.
            schedule_when_free()


def start_task(main: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """A task outside any group. A group would have to enclose the caller's block, which a fixture
    may enter in one task and leave in another. Keep what is returned while the task runs."""
    if _in_trio():
        return sys.modules["trio"].lowlevel.spawn_system_task(main, context=copy_context())
    return sys.modules["asyncio"].get_running_loop().create_task(main())


def interrupt_soon(interrupt: Callable[[], object]) -> bool:
    """Have this thread's event loop make a call that raises, at a point where that is safe.

    False if no loop is running. trio can only be asked for a KeyboardInterrupt.
    """
    with suppress(KeyError, RuntimeError, AttributeError):
        sys.modules["asyncio"].get_running_loop().call_soon_threadsafe(interrupt)
        return True
    with suppress(KeyError, RuntimeError, AttributeError):
        sys.modules["trio"].lowlevel.current_root_task()._runner.deliver_ki()
        return True
    return False


def cancellation_count() -> int:
    """How many cancellations of the present asyncio task are outstanding. It is 0 on trio."""
    return 0 if _in_trio() else int(sys.modules["asyncio"].current_task().cancelling())


def ctrl_c_count() -> int:
    """``asyncio.run`` turns Ctrl-C into a plain cancellation, and only its handler remembers.

    Should that private count ever go, the tree gets its usual stop signal.
    """
    handler = getattr(native.signal_handler(signal.SIGINT), "func", None)
    return int(getattr(getattr(handler, "__self__", None), "_interrupt_count", 0))


def _in_trio() -> bool:
    if "trio" in sys.modules:
        # AttributeError means that another thread is in the middle of importing trio.
        with suppress(RuntimeError, AttributeError):
            return bool(sys.modules["trio"].lowlevel.current_task())
    return False
