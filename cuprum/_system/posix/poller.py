"""Waits for descriptors: with epoll where there is one, else with kqueue or poll."""

import os
import select
import selectors

from cuprum._engine.system import Callback
from cuprum._system.posix.descriptors import Descriptors

_LONGEST_POLL = 86400.0


class _Epoll:
    """The selectors module does the same, at several times the cost per descriptor."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callback] = {}

    def watch(self, descriptor: int, callback: Callback, writing: bool) -> None:
        self._epoll.register(descriptor, select.EPOLLOUT if writing else select.EPOLLIN)
        self._callbacks[descriptor] = callback

    def unwatch(self, descriptor: int) -> None:
        # Closing would not be enough: a spawn in flight may hold a copy of the descriptor.
        del self._callbacks[descriptor]
        self._epoll.unregister(descriptor)

    def wait(self, seconds: float) -> list[Callback]:
        callbacks = self._callbacks
        return [callbacks[descriptor] for descriptor, _ in self._epoll.poll(seconds, 256)]

    def close(self) -> None:
        self._epoll.close()


class _Selector:
    def __init__(self) -> None:
        kind = getattr(selectors, "KqueueSelector", selectors.PollSelector)
        self._selector: selectors.BaseSelector = kind()

    def watch(self, descriptor: int, callback: Callback, writing: bool) -> None:
        events = selectors.EVENT_WRITE if writing else selectors.EVENT_READ
        self._selector.register(descriptor, events, callback)

    def unwatch(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)

    def wait(self, seconds: float) -> list[Callback]:
        return [key.data for key, _ in self._selector.select(seconds)]

    def close(self) -> None:
        self._selector.close()


class Poller:
    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._backend = _Epoll() if hasattr(select, "epoll") else _Selector()
        self.watch = self._backend.watch
        self.unwatch = self._backend.unwatch
        try:
            self._alarm, self._trigger = descriptors.own(*os.pipe())
        except OSError:
            self._backend.close()
            raise
        os.set_blocking(self._trigger, False)
        self.watch(self._alarm, self._silence, False)

    def wait(self, timeout: int | None) -> list[Callback]:
        seconds = _LONGEST_POLL if timeout is None else min(timeout / 1e9, _LONGEST_POLL)
        return self._backend.wait(seconds)

    def wake(self) -> None:
        try:
            os.write(self._trigger, b"!")
        except BlockingIOError:
            return  # Full of earlier wake-ups.

    def _silence(self) -> None:
        os.read(self._alarm, 65536)

    def close(self) -> None:
        self._backend.close()
        self._descriptors.close(self._alarm)
        self._descriptors.close(self._trigger)
