"""Waits for descriptors: with epoll where there is one, else with kqueue or poll."""

import os
import select
import selectors
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

from cuprum._engine.system import Callback
from cuprum._system.posix.descriptors import Descriptors

_LONGEST_POLL = 86400 * 10**9


class Poller(Protocol):
    def watch(self, descriptor: int, callback: Callback, writing: bool) -> None: ...

    def unwatch(self, descriptor: int) -> None: ...

    def wait(self, timeout: int | None) -> list[Callback]: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


def new_poller(descriptors: Descriptors) -> Poller:
    quick = hasattr(select, "epoll") and hasattr(os, "eventfd")
    return _Epoll(descriptors) if quick else _Selector(descriptors)


class _Epoll:
    """The selectors module does the same, at several times the cost per descriptor."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._callbacks: dict[int, Callback] = {}
        with ExitStack() as undo:
            self._epoll = undo.enter_context(select.epoll())
            (self._alarm,) = descriptors.own(os.eventfd(0))
            undo.callback(descriptors.close, self._alarm)
            # Edge-triggered, so that it never has to be read.
            self._epoll.register(self._alarm, select.EPOLLIN | select.EPOLLET)
            undo.pop_all()

    def watch(self, descriptor: int, callback: Callback, writing: bool) -> None:
        self._epoll.register(descriptor, select.EPOLLOUT if writing else select.EPOLLIN)
        self._callbacks[descriptor] = callback

    def unwatch(self, descriptor: int) -> None:
        # Closing would not be enough: a spawn in flight may hold a copy of the descriptor.
        del self._callbacks[descriptor]
        self._epoll.unregister(descriptor)

    def wait(self, timeout: int | None) -> list[Callback]:
        ready = []
        for descriptor, _ in self._epoll.poll(_seconds(timeout), 256):
            if descriptor != self._alarm:
                ready.append(self._callbacks[descriptor])
        return ready

    def wake(self) -> None:
        os.eventfd_write(self._alarm, 1)

    def close(self) -> None:
        self._epoll.close()
        self._descriptors.close(self._alarm)


class _Selector:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        kind = getattr(selectors, "KqueueSelector", selectors.PollSelector)
        self._selector: selectors.BaseSelector = kind()
        try:
            self._alarm, self._trigger = descriptors.own(*os.pipe())
        except OSError:
            self._selector.close()
            raise
        os.set_blocking(self._trigger, False)
        self.watch(self._alarm, partial(os.read, self._alarm, 65536), False)

    def watch(self, descriptor: int, callback: Callback, writing: bool) -> None:
        events = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self._selector.register(descriptor, events, callback)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def wait(self, timeout: int | None) -> list[Callback]:
        return [key.data for key, _ in self._selector.select(_seconds(timeout))]

    def wake(self) -> None:
        with suppress(BlockingIOError):  # Full of earlier wake-ups.
            os.write(self._trigger, b"!")

    def close(self) -> None:
        self._selector.close()
        self._descriptors.close(self._alarm)
        self._descriptors.close(self._trigger)


def _seconds(timeout: int | None) -> float:
    return (_LONGEST_POLL if timeout is None or timeout > _LONGEST_POLL else timeout) / 1e9
