"""Starting threads and waking them, in ways that signal handlers and gevent cannot upset."""

import select
import selectors
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context
from types import BuiltinFunctionType
from typing import Protocol, TypeAlias

from cuprum._host import native

# Callbacks that take no arguments, and the two defaults for when there is nothing to call.

Callback: TypeAlias = Callable[[], object]


def do_nothing() -> None:
    """For a callback that nobody has asked for."""


def never() -> bool:
    """For a wait that has no condition of its own, and so lasts until the end or a deadline."""
    return False


# How one thread ends another's wait.
#
# ``notify`` never blocks and takes no lock, so any thread, signal handler or finalizer may call it.
# A wait may always end early, so whoever waits looks again at what it was waiting for.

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


# Starts threads in a way that an exception from a signal handler cannot upset.
#
# ``threading.Thread.start`` takes locks and waits on a condition, and an exception in the middle of
# that can leave either in a bad state. Starting a raw thread is a single call.

_LONGEST_START = 30


def start_raw_thread(
    prepare: Callable[[], object], work: Callable[[], object] = do_nothing
) -> None:
    """The new thread calls both. We wait for ``prepare``, and raise what it raises."""
    ready, errors = LockWakeup(), []

    def main() -> None:
        try:
            prepare()
        except Exception as error:
            errors.append(error.with_traceback(None))  # Its frames may keep files open.
            return
        finally:
            ready.notify()
        work()

    give_up_at = native.time.monotonic() + _LONGEST_START
    native.thread.start_new_thread(main, ())
    while not ready.wait(None):
        if sys.is_finalizing() or native.time.monotonic() > give_up_at:
            raise RuntimeError("can't start new thread: it was never given a turn")
    if errors:
        raise errors.pop()


def try_in_raw_thread(work: Callable[[], object]) -> bool:
    """False if no thread can be had, so that the caller has to do the work."""
    try:
        native.thread.start_new_thread(work, ())
    except RuntimeError:
        return False
    return True


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def new_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """A thread for the user's code, which sees the context variables of the present thread."""
    return threading.Thread(target=copy_context().run, args=(target,), name=name, daemon=True)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    thread = new_thread(name, target)
    if has_green_threads():
        thread.start()  # It is a greenlet, and belongs on our own hub.
    else:
        start_raw_thread(thread.start)
    return thread
