"""The few things that we need from asyncio and trio which anyio does not offer.

A program that has not imported trio or asyncio cannot be running it, so neither is imported here.
We look in ``sys.modules``, and take a ``KeyError`` to mean that the library is not in use.
"""

import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, cast

from cuprum._host import native

_Schedule = Callable[[Callable[[], None]], object]


def in_task() -> bool:
    """Whether we are being called from an asyncio or trio task."""
    with suppress(KeyError, RuntimeError, AttributeError):
        return _in_trio() or sys.modules["asyncio"].current_task() is not None
    return False


def asyncio_loop() -> Any:
    """The event loop of the present task, or None if it is a task of trio."""
    return None if _in_trio() else sys.modules["asyncio"].get_running_loop()


def scheduler() -> _Schedule:
    """Return a function with which any thread can have this thread's event loop make a call.

    That function raises ``RuntimeError`` once the loop has closed. It does not wait for the call to
    be made. anyio's equivalent does wait, which the supervisor must never do.
    """
    if (loop := asyncio_loop()) is None:
        return cast(_Schedule, sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon)
    return cast(_Schedule, loop.call_soon_threadsafe)


def start_task(main: Callable[[], Coroutine[Any, Any, None]]) -> object:
    """Start a task outside any task group. Keep a reference to the result while the task runs.

    A task group would have to enclose the user's ``async with`` block, and be left by the task that
    entered it. A test fixture may enter that block in one task and leave it in another.
    """
    if (loop := asyncio_loop()) is None:
        return sys.modules["trio"].lowlevel.spawn_system_task(main, context=copy_context())
    return loop.create_task(main())


def interrupt_soon(interrupt: Callable[[], object]) -> bool:
    """Have this thread's event loop call ``interrupt`` at a point where it is safe to raise.

    Return False if no loop is running. trio cannot be given the call, and is asked to raise
    ``KeyboardInterrupt`` instead.
    """
    with suppress(KeyError, RuntimeError, AttributeError):
        sys.modules["asyncio"].get_running_loop().call_soon_threadsafe(interrupt)
        return True
    with suppress(KeyError, RuntimeError, AttributeError):
        sys.modules["trio"].lowlevel.current_root_task()._runner.deliver_ki()  # noqa: SLF001
        return True
    return False


def cancellation_count() -> int:
    """How many cancellations of the present asyncio task are outstanding. It is 0 on trio."""
    return 0 if _in_trio() else int(sys.modules["asyncio"].current_task().cancelling())


def ctrl_c_count() -> int:
    """Return how many times ``asyncio.run`` has had Ctrl-C, or 0 if that cannot be told.

    It turns Ctrl-C into a plain cancellation, and only a private count behind its signal handler
    shows the difference. If a later Python drops that count, Ctrl-C will look like any other
    cancellation, and the run's processes will get the usual stop signal.
    """
    handler = getattr(native.signal_handler(signal.SIGINT), "func", None)
    return int(getattr(getattr(handler, "__self__", None), "_interrupt_count", 0))


def _in_trio() -> bool:
    if "trio" in sys.modules:
        # AttributeError means that another thread is in the middle of importing trio.
        with suppress(RuntimeError, AttributeError):
            return bool(sys.modules["trio"].lowlevel.current_task())
    return False
