"""Starts threads in a way that an exception from a signal handler cannot upset.

``threading.Thread.start`` takes locks and waits on a condition, and an exception in the middle of
that can leave either in a bad state. Starting a raw thread is a single call.
"""

import sys
import threading
from collections.abc import Callable
from contextvars import copy_context

from cuprum._host import native
from cuprum._host.callbacks import do_nothing
from cuprum._host.wakeup import LockWakeup, has_green_threads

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
