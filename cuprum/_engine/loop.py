"""One turn of the engine: wait, then serve descriptors, messages, timers and searches."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Protocol, TypeAlias

from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Query, SearchResult, System
from cuprum._host.callbacks import Callback

Answer: TypeAlias = Callable[[SearchResult | Exception], None]


class Supervised(Protocol):
    """A run, as the loop knows it."""

    shared: SharedRun

    def end_by_force(self, error: BaseException) -> None: ...


class _Searches:
    """Queries that wait for one search at a time."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Query, Answer]] = []
        self.busy = False


class Loop:
    """The timers and messages of some runs. One thread turns it, and any thread may ``post``."""

    def __init__(self, system: System, in_background: Callable[[Callback], object]) -> None:
        self.system = system
        self.inbox: deque[Callback] = deque()
        self.runs: set[Supervised] = set()
        self.threads: set[int] = set()
        """The ids of the loop's own thread and of its searches. A run that a finalizer starts on
        one of these needs another loop, or it would wait for itself."""
        self.pid = os.getpid()
        self._in_background = in_background
        self._now = system.now
        self._heap: list[tuple[int, int]] = []
        self._timers: dict[int, Callback] = {}
        self._tickets = count()
        # Samples and snapshots have a queue of their own, so that measuring one tree never holds
        # up the clean-up of another.
        self._searches, self._looks = _Searches(), _Searches()

    def post(self, message: Callback) -> None:
        """Have the loop call ``message``. In a forked child there is no loop to call it."""
        if os.getpid() == self.pid:
            self.inbox.append(message)
            self.system.wake()

    def call_at(self, when: int, callback: Callback) -> int:
        ticket = next(self._tickets)
        self._timers[ticket] = callback
        heappush(self._heap, (when, ticket))
        return ticket

    def cancel(self, ticket: int) -> None:
        """The entry stays in the heap, which is rebuilt once most of it has been cancelled."""
        self._timers.pop(ticket, None)
        if len(self._heap) > 2 * len(self._timers) + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self._timers]
            heapify(self._heap)

    def next_timer(self) -> int | None:
        heap = self._heap
        while heap and heap[0][1] not in self._timers:
            heappop(heap)
        return heap[0][0] if heap else None

    def search(self, query: Query, answer: Answer) -> None:
        """Runs that ask together share one search."""
        (self._searches if query.look is None else self._looks).waiting.append((query, answer))

    def turn(self, longest: int | None) -> None:
        timeout = longest
        if self.inbox:
            timeout = 0
        elif (when := self.next_timer()) is not None:
            delay = max(when - self._now(), 0)
            timeout = delay if longest is None else min(delay, longest)
        # Timers are served between callbacks, so that many busy runs cannot delay a deadline.
        ready, inbox = self.system.poll(timeout), self.inbox
        for callback in ready:
            callback()
            self._fire_timers()
        for _ in range(len(inbox)):
            inbox.popleft()()
            self._fire_timers()
        self._fire_timers()
        for queue in (self._searches, self._looks):
            if queue.waiting and not queue.busy:
                batch, queue.waiting, queue.busy = queue.waiting, [], True
                self._in_background(partial(self._search, queue, batch))

    def _fire_timers(self) -> None:
        now = self._now()
        while self._heap and self._heap[0][0] <= now:
            _, ticket = heappop(self._heap)
            if (callback := self._timers.pop(ticket, None)) is not None:
                callback()

    def _search(self, queue: _Searches, batch: list[tuple[Query, Answer]]) -> None:
        findings: list[SearchResult | Exception]
        try:
            findings = [*self.system.search([query for query, _ in batch])]
        except Exception as error:
            findings = [error] * len(batch)
        self.post(partial(self._answer, queue, batch, findings))

    def _answer(
        self,
        queue: _Searches,
        batch: list[tuple[Query, Answer]],
        findings: list[SearchResult | Exception],
    ) -> None:
        queue.busy = False
        for (_, answer), finding in zip(batch, findings, strict=True):
            answer(finding)
            self._fire_timers()

    def end_by_force(self, error: BaseException) -> None:
        """Kill every run, because the loop has raised and cannot be trusted to turn again.

        A run that is still launching stays in ``runs``, and needs another call.
        """
        self.inbox.clear()
        self._searches.waiting.clear()
        self._looks.waiting.clear()
        self._timers.clear()
        for run in self.runs.copy():
            try:
                run.end_by_force(error)
            except Exception as later:
                error.add_note(f"and while cleaning up: {later!r}")
