"""Starts threads and wakes them, in ways that signal handlers and gevent cannot upset.

A *wake-up* is how one thread ends another's wait. It stands in for ``threading.Event``, whose
``set`` takes a lock, and so can deadlock in a signal handler that has interrupted the lock's
holder.

A *raw thread* is one that is started with the unpatched ``_thread`` module. It is a real thread
even where gevent or eventlet has turned ``threading``'s into *green threads*, which take turns on
one real thread under a scheduler called the *hub*.
"""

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

Callback: TypeAlias = Callable[[], object]


def do_nothing() -> None:
    """The default for a callback that nobody has asked for."""


def never() -> bool:
    """A condition that is never met, for a wait that lasts until a run's end or a deadline."""
    return False


# The most seconds that one blocking wait lasts. Python runs signal handlers only between waits, and
# a signal does not always end a wait: not on Windows, not if it comes just before the wait begins,
# and not if the system hands it to another thread. Without this limit, Ctrl-C could go unnoticed.
LONGEST_WAIT = 0.1


class Wakeup(Protocol):
    """What one blocked thread waits on, until another thread notifies it.

    The waiter checks its condition, waits, and checks again. The notifier makes the condition true,
    and then notifies. Those two race, since the notification may come between the waiter's check
    and its wait. So a notification is remembered until a wait consumes it, and that wait returns at
    once. Several notifications may count as one, and a wait may also end with none.
    """

    def notify(self) -> None:
        """End the present wait, or else the next one.

        This never waits for a lock, so any thread, signal handler or finalizer may call it.
        """

    def wait(self, seconds: float | None) -> bool:
        """Wait for up to ``seconds``, or ``LONGEST_WAIT`` if that is less. Return True if
        notified."""


class AsyncWakeup(Protocol):
    """Like a ``Wakeup``, but for an async task to await. Any thread may notify it."""

    notified: bool
    """True if there is a notification that no wait has consumed yet."""

    def notify(self) -> None: ...

    def wait(self, seconds: float | None) -> Awaitable[None]: ...


def has_green_threads() -> bool:
    """Whether gevent or eventlet has patched the standard library."""
    return not isinstance(select.select, BuiltinFunctionType)


def new_wakeup() -> Wakeup:
    """Return a wake-up that suits this program. A lock would block all its green threads at
    once."""
    return PipeWakeup() if has_green_threads() else LockWakeup()


class LockWakeup:
    """A wake-up that blocks the whole thread, and needs no descriptor.

    Its lock guards nothing, and serves as a flag that can be waited for. Unlocked means that a
    notification is pending. ``notify`` releases the lock, and ``wait`` consumes the notification by
    acquiring the lock again.
    """

    def __init__(self) -> None:
        self._lock = native.thread.allocate_lock()
        self._lock.acquire()

    def notify(self) -> None:
        # If it is unlocked, the waiter has yet to consume an earlier notification. It will check
        # its condition after that, and so will see our change too.
        if self._lock.locked():
            with suppress(RuntimeError):  # Another thread released it since we looked.
                self._lock.release()

    def wait(self, seconds: float | None) -> bool:
        return self._lock.acquire(True, limited(seconds))


class PipeWakeup:
    """A wake-up that can be polled beside other descriptors, by our threads or by a hub.

    ``notify`` writes a byte to a pipe, which stays readable until ``clear`` reads it. The waiter
    has to clear first and look for work afterwards. In the other order, it could swallow the
    notification for work that arrived in between.

    There is no ``close``, since closing would race with a late ``notify`` from another thread,
    which could then write to some other file that had been given the descriptor's number. The pipe
    closes when the last reference to this object goes, and a thread that is notifying holds a
    reference.
    """

    def __init__(self) -> None:
        self._ends = list(map(native.owned, native.os.pipe(), "rw"))
        if sys.platform != "win32":
            for end in self._ends:
                native.os.set_blocking(end.fileno(), False)

    def fileno(self) -> int:
        return self._ends[0].fileno()

    def notify(self) -> None:
        # If a non-blocking pipe is full this writes nothing, which is fine: it is readable already.
        self._ends[1].write(b"!")

    def clear(self) -> bool:
        """Consume pending notifications, and return whether there were any."""
        return bool(self._ends[0].read(4096))

    def wait(self, seconds: float | None) -> bool:
        # Here we want the patched selector, since it lets other green threads run while we wait.
        with selectors.DefaultSelector() as selector:
            selector.register(self.fileno(), selectors.EVENT_READ)
            selector.select(limited(seconds))
        return self.clear()


def limited(seconds: float | None) -> float:
    """How long one blocking wait may last, if the whole wait is for ``seconds``."""
    return LONGEST_WAIT if seconds is None else min(max(seconds, 0), LONGEST_WAIT)


_LONGEST_START = 30
"""How many seconds we wait for a new thread to get going before we give up on it."""


def start_raw_thread(
    prepare: Callable[[], object], work: Callable[[], object] = do_nothing
) -> None:
    """Start a raw thread that calls ``prepare`` and then ``work``.

    We wait until ``prepare`` is done. If it raises, we raise its exception, and ``work`` is
    skipped.

    ``threading.Thread.start`` takes locks and waits on a condition, and an exception from a signal
    handler in the middle of that can leave either in a bad state. Starting a raw thread is a single
    call, which either happens or does not.
    """
    ready, errors = LockWakeup(), []

    def main() -> None:
        try:
            prepare()
        except Exception as error:
            # The starter reads ``errors`` once it is notified, so this has to come first. We drop
            # the traceback, whose frames may keep files open.
            errors.append(error.with_traceback(None))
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
    """Start ``work`` in a raw thread. Return False, having done nothing, if none can be started."""
    try:
        native.thread.start_new_thread(work, ())
    except RuntimeError:
        return False
    return True


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def new_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Return an unstarted thread for the user's code, with a copy of our context variables."""
    return threading.Thread(target=copy_context().run, args=(target,), name=name, daemon=True)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start an ordinary thread for the user's code, safely from the user's signal handlers."""
    thread = new_thread(name, target)
    if has_green_threads():
        # This thread is really a greenlet, and has to be started here to run on this thread's hub.
        thread.start()
    else:
        # Signal handlers run only on the main thread, so none can interrupt ``start`` over there.
        start_raw_thread(thread.start)
    return thread
