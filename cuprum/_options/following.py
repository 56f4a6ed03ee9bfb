"""Lets threads follow the ``scope`` and ``budget`` blocks of the main thread.

A thread *follows* a block if the block's scope or budget applies to the runs that the thread makes.
Both are kept in context variables. A task gets a copy of its creator's context variables, but a
thread starts with none, so the workers of a pool would escape the block around the pool.

So when the main thread enters a block outside any task, we also put the block on a list that every
thread can read, and note which threads exist at that moment. Any thread that is not among those
must have started inside the block, and follows it. A block that a task enters is not listed,
because tasks take turns: we could not tell which of them had started a thread.

There is no lock. Only the main thread adds and removes blocks, and other threads read a copy of the
list. ``ThreadInheritedVar.set_to`` explains the one race, between a block's end and a thread that
reads.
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
"""The thread in which this context began, or None if the context is to follow no block. A copy of a
context, such as ``asyncio.to_thread`` and our own threads use, keeps this value. So work that is
handed over with its context is judged by the thread that it came from."""

_THREADS_INHERIT = getattr(sys.flags, "thread_inherit_context", False)
"""Whether every new thread gets a copy of its creator's context, as it can from Python 3.14. A
copied context is then no sign that work was handed over, so we go by the present thread."""


def _thread_of_context() -> threading.Thread | None:
    """The thread whose age decides which blocks this code follows, or None to follow none."""
    try:
        thread = _origin.get()
    except LookupError:
        _origin.set(thread := threading.current_thread())
    return threading.current_thread() if _THREADS_INHERIT and thread else thread


# Record the importing thread as the origin of its context at once. That thread may copy its context
# before it first calls us, and the copy would then count as whichever thread ran it.
_thread_of_context()


def context_outside_blocks() -> Context:
    """Make a context in which no scope or budget applies, for runs that we start ourselves."""
    context = Context()
    context.run(_origin.set, None)
    return context


class _Block(Generic[T]):
    """A block that the main thread is in."""

    def __init__(self, value: T) -> None:
        self.value = value
        self.thread = threading.current_thread()
        self.older_threads = frozenset(threading.enumerate())
        """The threads that existed when the block was entered, and so do not follow it."""


class ThreadInheritedVar(Generic[T]):
    """A context variable that threads also inherit from the main thread's blocks.

    If the variable is not set in a thread's own context, the thread gets the value of the innermost
    open block that it was started in. A subclass can override the two ``_check`` methods to raise
    where that guess would be unsafe.
    """

    def __init__(self, name: str, default: T) -> None:
        self._own: ContextVar[T | None] = ContextVar(name, default=None)
        self._default = default
        self._blocks: list[_Block[T]] = []
        """The blocks that the main thread is in, outermost first."""
        self._outlived: WeakKeyDictionary[threading.Thread, T] = WeakKeyDictionary()
        """For each thread that has outlived the block that it started in, that block's value."""

    def get(self, *, to_extend: bool = False) -> T:
        """Return the value that applies to the present task or thread.

        ``to_extend`` says that the caller is about to enter a block of its own. A thread that is
        older than the main thread's block is allowed to do that, so ``_check_older`` is skipped.
        """
        if (own := self._own.get()) is not None:
            return own
        # We have to copy ``_blocks`` before we read ``_outlived``. ``set_to`` says why.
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
        """Raise if it is unsafe for a thread to use ``value`` while the main thread is in a block.

        ``innermost`` is the value of the main thread's innermost block. The two differ if the
        thread is older than that block, and yet may be doing work for it.
        """

    def _check_outlived(self, value: T, ended: T) -> None:
        """Raise if it is unsafe for a thread to use ``value`` after its own block has ended.

        ``ended`` is the value of the block that the thread was started in, and has been following.
        """

    @contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        """Set the variable for a ``with`` block, and list it if new threads should follow it."""
        block = _Block(value) if in_main_thread() and not in_task() else None
        token = self._own.set(value)
        try:
            if block is not None:
                self._blocks.append(block)
            yield
        finally:
            try:
                # This races with ``get`` in the threads that the block has started. We add them to
                # ``_outlived`` before we remove the block, and ``get`` reads the two in the
                # opposite order, so it finds the value in at least one. Otherwise a thread could
                # find neither, and would silently run a command without the block's ``dry_run`` or
                # ``via``.
                for thread in set(threading.enumerate()) - block.older_threads if block else ():
                    self._outlived.setdefault(thread, value)
            finally:
                if block in self._blocks:
                    self._blocks.remove(block)
                self._own.reset(token)
