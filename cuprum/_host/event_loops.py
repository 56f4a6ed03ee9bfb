"""What anyio does not offer: telling whether a loop runs, and reaching it without a wait.

A program that has not imported trio or asyncio is not running it, so neither is imported here.
"""

import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from cuprum._host import native


def in_task() -> bool:
    with suppress(KeyError, RuntimeError, AttributeError):
        return _in_trio() or sys.modules["asyncio"].current_task() is not None
    return False


def scheduler() -> Callable[[Callable[[], None]], object]:
    """How another thread has the present loop make a call. It raises RuntimeError once that has
    closed. anyio's own way waits for the call to be made, which the supervisor must never do."""
    schedule: Callable[[Callable[[], None]], object] = (
        sys.modules["trio"].lowlevel.current_trio_token().run_sync_soon
        if _in_trio()
        else sys.modules["asyncio"].get_running_loop().call_soon_threadsafe
    )
    return schedule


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
        sys.modules["trio"].lowlevel.current_root_task()._runner.deliver_ki()  # noqa: SLF001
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
