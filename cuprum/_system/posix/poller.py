"""The supervisor's one wait: for descriptors to become ready, and for children to exit."""

import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cuprum._host import native
from cuprum._host.native import select
from cuprum._host.threads import Callback, PipeWakeup, do_nothing

# Times are in nanoseconds. A *gap* is the pause between two checks of the children that have no
# pidfd. Its minimum grows with their number, so that checking thousands cannot take all our time.
_LONGEST_POLL = 86400 * 10**9
_SHORTEST_GAP = 200_000
_LONGEST_GAP = 20_000_000
_GAP_PER_CHILD = 10_000


class Poller:
    """Waits on epoll, kqueue or poll, and returns the callbacks of whatever is ready.

    Only the supervisor's thread uses it, except that any thread may call ``wake``.

    An exit is noticed through a pidfd where the system has them. Otherwise each child's callback is
    returned at intervals, which grow while nothing happens, and the callback checks for itself.
    """

    def __init__(self) -> None:
        self._wakeup: PipeWakeup | None = PipeWakeup()
        self._queue, self._unit = _new_queue()
        self._callbacks: dict[int, Callback] = {}
        self._pidfds: dict[int, int] = {}
        self._polled_children: dict[int, Callback] = {}
        self.after_exit: Callback = do_nothing
        """Called when a child has been reaped, before its run hears of that."""
        self._polled_at = 0
        self._gap = _SHORTEST_GAP
        self.watch(self._wakeup.fileno(), partial(_clear, weakref.ref(self._wakeup)), False)

    def wake(self) -> None:
        # This races with ``close``, which only drops its reference to the pipe. Our own reference
        # keeps the pipe open, so we cannot write to a descriptor number that has been reused.
        if (wakeup := self._wakeup) is not None:
            wakeup.notify()

    def watch(self, descriptor: int, callback: Callback, writing: bool) -> None:
        self._queue.register(descriptor, select.POLLOUT if writing else select.POLLIN)
        self._callbacks[descriptor] = callback

    def unwatch(self, descriptor: int) -> None:
        # Closing the descriptor would not be enough. epoll goes on watching while any copy is open,
        # and a child that another thread is spawning has a copy until its ``exec``.
        del self._callbacks[descriptor]
        self._queue.unregister(descriptor)
        self.expect_exit()

    def watch_exit(self, pid: int, callback: Callback) -> None:
        # pidfd_open is refused by old kernels and sandboxes, and when descriptors have run out.
        with suppress(OSError):
            if hasattr(os, "pidfd_open"):
                self._pidfds[pid] = os.pidfd_open(pid)
                # The user's program could take a lower number for one of its standard streams.
                if self._pidfds[pid] > 2:
                    return self.watch(self._pidfds[pid], callback, False)
        self.unwatch_exit(pid)
        self._polled_children[pid] = callback
        self.expect_exit()

    def unwatch_exit(self, pid: int) -> None:
        self._polled_children.pop(pid, None)
        if (pidfd := self._pidfds.pop(pid, None)) is not None:
            if pidfd in self._callbacks:
                self.unwatch(pidfd)
            native.os.close(pidfd)
        self.after_exit()

    def expect_exit(self) -> None:
        """Poll often for a while. A spawn, a signal or the end of a pipe often precedes an exit."""
        self._gap = _SHORTEST_GAP

    def poll(self, timeout: int | None) -> list[Callback]:
        """Wait for up to ``timeout`` nanoseconds, and return the callbacks that are due."""
        timeout = _LONGEST_POLL if timeout is None else min(timeout, _LONGEST_POLL)
        poll_at = self._polled_at + max(self._gap, _GAP_PER_CHILD * len(self._polled_children))
        if self._polled_children:
            timeout = min(timeout, max(poll_at - native.time.monotonic_ns(), 0))
        ready = [self._callbacks[each] for each, _ in self._queue.poll(timeout / self._unit)]
        if self._polled_children and (now := native.time.monotonic_ns()) >= poll_at:
            self._polled_at, self._gap = now, min(self._gap * 2, _LONGEST_GAP)
            ready += self._polled_children.values()
        return ready

    def close(self) -> None:
        """Close our descriptors, without unregistering any.

        A forked child calls this too. It shares the kernel's queue with its parent, so to
        unregister a descriptor there would stop the parent from watching it.
        """
        self._wakeup = None
        with suppress(AttributeError, OSError):  # A poll object has no descriptor.
            self._queue.close()
        self._callbacks.clear()
        self.after_exit = do_nothing
        while self._pidfds:
            native.os.close(self._pidfds.popitem()[1])


def _clear(reference: "weakref.ref[PipeWakeup]") -> None:
    """Empty the wake-up pipe.

    The reference is weak because, if the supervisor fails, its traceback keeps this callback alive,
    and that must not keep the pipe open.
    """
    if (wakeup := reference()) is not None:
        wakeup.clear()


def _new_queue() -> tuple[Any, float]:
    """An object like ``select.poll()``, and the nanoseconds in its unit of time."""
    if sys.platform == "linux" and hasattr(select, "epoll"):
        return _kernel_queue(select.epoll), 1e9
    # On macOS, poll does not work for terminals.
    return (_Kqueue(select), 1e9) if hasattr(select, "kqueue") else (select.poll(), 1e6)


def _kernel_queue(create: Callable[[], Any]) -> Any:
    """Create an epoll or kqueue object whose descriptor is above 2.

    If the user's program has closed a standard stream, the first queue gets that number. We keep
    such queues open until we have one with a higher number.
    """
    queues = [create()]
    while queues[-1].fileno() < 3:
        queues.append(create())
    return queues[-1]


class _Kqueue:
    """A kqueue with the methods of an epoll object."""

    def __init__(self, module: Any) -> None:
        self._select = module
        self._queue = _kernel_queue(module.kqueue)
        self.close = self._queue.close
        self._filters: dict[int, int] = {}
        self._broken: set[int] = set()
        """Pipes whose readers have gone, which FreeBSD refuses to watch. A write to one would not
        block, so ``poll`` always reports them as ready."""

    def register(self, descriptor: int, events: int) -> None:
        writing = events == select.POLLOUT
        kind = self._select.KQ_FILTER_WRITE if writing else self._select.KQ_FILTER_READ
        try:
            self._change(descriptor, kind, self._select.KQ_EV_ADD)
        except BrokenPipeError:
            self._broken.add(descriptor)
        self._filters[descriptor] = kind

    def unregister(self, descriptor: int) -> None:
        kind = self._filters.pop(descriptor)
        if descriptor in self._broken:
            self._broken.remove(descriptor)
            return
        with suppress(FileNotFoundError):  # FreeBSD drops the event when a pipe's reader goes.
            self._change(descriptor, kind, self._select.KQ_EV_DELETE)

    def _change(self, descriptor: int, kind: int, action: int) -> None:
        self._queue.control([self._select.kevent(descriptor, kind, action)], 0, 0)

    def poll(self, seconds: float) -> list[tuple[int, int]]:
        events = self._queue.control(None, 256, 0 if self._broken else seconds)
        broken = [(descriptor, self._filters[descriptor]) for descriptor in self._broken]
        return [(event.ident, event.filter) for event in events] + broken
