"""Lets threads follow the ``scope`` and ``budget`` blocks of the main thread.

A task gets a copy of its creator's context variables, but a thread starts with none. So a block
that the main thread enters, outside any task, is also put on a list that every thread can read,
with the threads that exist at that moment. Any other thread must have started inside the block.
Tasks are left out, because they take turns: we could not tell which of them had started a thread.

There is no lock. Only the main thread changes the list, and readers take a copy.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from cuprum._host.event_loops import in_task
from cuprum._host.threads import in_main_thread

T = TypeVar("T")

_origin: ContextVar[threading.Thread | None] = ContextVar("cuprum_origin")
"""The thread in which this context began, or None if it is to follow no block. A copy of a context,
as ``asyncio.to_thread`` and our own threads use, counts as that thread wherever it runs."""

_THREADS_INHERIT = getattr(sys.flags, "thread_inherit_context", False)
"""Python 3.14 can give every new thread a copy of the context, so a copy tells us nothing there."""


def _thread_of_context() -> threading.Thread | None:
    try:
        thread = _origin.get()
    except LookupError:
        _origin.set(thread := threading.current_thread())
    return threading.current_thread() if _THREADS_INHERIT and thread else thread


# A copy of the importing thread's context may be made before that thread has called us.
_thread_of_context()


def context_outside_blocks() -> Context:
    """A context for runs of our own, to which no scope or budget applies, in any thread."""
    context = Context()
    context.run(_origin.set, None)
    return context


class _Block(Generic[T]):
    """A block that the main thread is in."""

    def __init__(self, value: T) -> None:
        self.value = value
        self.thread = threading.current_thread()
        self.older_threads = frozenset(threading.enumerate())


class Followed(Generic[T]):
    """A context variable. Where it is not set, a thread sees the block that it was started in."""

    def __init__(self, name: str, default: T) -> None:
        self._own: ContextVar[T | None] = ContextVar(name, default=None)
        self._default = default
        self._blocks: list[_Block[T]] = []
        self._outlived: WeakKeyDictionary[threading.Thread, T] = WeakKeyDictionary()
        """For each thread that has outlived the block that it started in, that block's value."""

    def get(self, *, to_extend: bool = False) -> T:
        """``to_extend`` says that the caller is about to enter a block of its own."""
        if (own := self._own.get()) is not None:
            return own
        thread, blocks = _thread_of_context(), self._blocks.copy()
        if thread is None or not (blocks or self._outlived):
            return self._default
        value = self._default
        for block in blocks:
            if thread not in block.older_threads:
                value = block.value
        if thread in self._outlived:
            self._check_outlived(value, self._outlived[thread])
        if blocks and thread is not blocks[-1].thread and not to_extend:
            self._check_older(value, blocks[-1].value)
        return value

    def _check_older(self, value: T, innermost: T) -> None:
        """Raise if a thread must not go by ``value`` while the main thread is in ``innermost``."""

    def _check_outlived(self, value: T, ended: T) -> None:
        """Raise if a thread must not go by ``value`` after it has followed ``ended``."""

    @contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        block = _Block(value) if in_main_thread() and not in_task() else None
        token = self._own.set(value)
        try:
            if block is not None:
                self._blocks.append(block)
            yield
        finally:
            try:
                # This comes first, so that a thread always finds the block in one of the two.
                for thread in set(threading.enumerate()) - block.older_threads if block else ():
                    self._outlived.setdefault(thread, value)
            finally:
                if block in self._blocks:
                    self._blocks.remove(block)
                self._own.reset(token)
