"""A queue in which threads and tasks take turns, for those that wait as generators."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cuprum._engine.supervisor import Engine
from cuprum._host.callbacks import Callback


class Turns:
    """First come, first served. A lock would not do, since a task must not block on one."""

    def __init__(self, engine: Engine, listeners: list[Callback]) -> None:
        """``listeners`` are called whenever a turn has ended."""
        self.engine = engine
        self.listeners = listeners
        self._queues: dict[int, list[tuple[int, object]]] = {}
        """One for each process, since the threads that were waiting do not survive a fork."""

    @contextmanager
    def place(self) -> Iterator[Callable[[], bool]]:
        """Join the queue for the length of a block, which is given a test of whose turn it is."""
        mine, queue = (threading.get_ident(), object()), self._queues.setdefault(os.getpid(), [])
        try:
            queue.append(mine)
            yield lambda: queue[0] is mine
        finally:
            if mine in queue:
                queue.remove(mine)
            for listener in self.listeners.copy() if queue else ():
                listener()

    def has_this_thread(self) -> bool:
        me = threading.get_ident()
        return any(thread == me for thread, _ in self._queues.get(os.getpid(), []).copy())
