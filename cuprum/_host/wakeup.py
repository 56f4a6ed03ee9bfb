"""How one thread ends another's wait.

``notify`` never blocks and takes no lock, so any thread, signal handler or finalizer may call it. A
wait may always end early, so whoever waits looks again at what it was waiting for.
"""

import select
import selectors
import sys
from collections.abc import Awaitable
from contextlib import suppress
from types import BuiltinFunctionType
from typing import Protocol

from cuprum._host import native

# Python runs signal handlers between waits, and a signal does not always end one: not on Windows,
# not if it comes just before the wait begins, and not if the system hands it to another thread.
LONGEST_WAIT = 0.1


class Wakeup(Protocol):
    """What a blocked caller waits on."""

    def notify(self) -> None: ...

    def wait(self, seconds: float | None) -> bool:
        """Whether it was notified."""


class AsyncWakeup(Protocol):
    """What a task waits on."""

    notified: bool

    def notify(self) -> None: ...

    def wait(self, seconds: float | None) -> Awaitable[None]: ...


def has_green_threads() -> bool:
    """Whether gevent or eventlet has patched the standard library."""
    return not isinstance(select.select, BuiltinFunctionType)


def new_wakeup() -> Wakeup:
    return PipeWakeup() if has_green_threads() else LockWakeup()


class LockWakeup:
    """Blocks the whole thread, and costs no descriptor."""

    def __init__(self) -> None:
        self._lock = native.thread.allocate_lock()
        self._lock.acquire()

    def notify(self) -> None:
        if self._lock.locked():
            with suppress(RuntimeError):  # Another thread released it since we looked.
                self._lock.release()

    def wait(self, seconds: float | None) -> bool:
        return self._lock.acquire(True, _limited(seconds))


class PipeWakeup:
    """Can be polled beside other descriptors, by the supervisor or by gevent's or eventlet's hub.

    Nobody closes it. It closes when the last thread lets go of it, so a ``notify`` that comes late
    cannot write to a descriptor whose number has passed to some other file.
    """

    def __init__(self) -> None:
        self._ends = list(map(native.owned, native.os.pipe(), "rw"))
        if sys.platform != "win32":
            for end in self._ends:
                native.os.set_blocking(end.fileno(), False)

    def fileno(self) -> int:
        return self._ends[0].fileno()

    def notify(self) -> None:
        self._ends[1].write(b"!")

    def clear(self) -> bool:
        return bool(self._ends[0].read(4096))

    def wait(self, seconds: float | None) -> bool:
        with selectors.DefaultSelector() as selector:  # The patched one, which lets others run.
            selector.register(self.fileno(), selectors.EVENT_READ)
            selector.select(_limited(seconds))
        return self.clear()


def _limited(seconds: float | None) -> float:
    return LONGEST_WAIT if seconds is None else min(max(seconds, 0), LONGEST_WAIT)
