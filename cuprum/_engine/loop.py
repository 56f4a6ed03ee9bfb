"""One turn of the engine: wait, then serve descriptors, messages, timers and searches."""

from collections import deque
from collections.abc import Callable
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Protocol, TypeAlias

from cuprum._engine.system import Callback, Query, SearchResult, System

Answer: TypeAlias = Callable[[SearchResult | Exception], None]


class Run(Protocol):
    def abort(self, error: BaseException) -> None: ...


class Host(Protocol):
    """Whoever turns the loop."""

    def post(self, message: Callback) -> None:
        """From any thread: have the loop call ``message``."""

    def run_launch(self, task: Callback) -> None: ...

    def run_search(self, task: Callback) -> None: ...


class Loop:
    def __init__(self, system: System, host: Host) -> None:
        self.system = system
        self.host = host
        self._now = system.now
        self.inbox: deque[Callback] = deque()
        self.runs: set[Run] = set()
        self._heap: list[tuple[int, int]] = []
        self._timers: dict[int, Callback] = {}
        self._tickets = count()
        self._queries: list[tuple[Query, Answer]] = []
        self._searching = False

    def call_at(self, when: int, callback: Callback) -> int:
        ticket = next(self._tickets)
        self._timers[ticket] = callback
        heappush(self._heap, (when, ticket))
        return ticket

    def cancel(self, ticket: int) -> None:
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
        self._queries.append((query, answer))

    def turn(self, longest: int | None) -> None:
        timeout = longest
        if self.inbox:
            timeout = 0
        elif (when := self.next_timer()) is not None:
            delay = when - self._now()
            if longest is None or delay < longest:
                timeout = delay if delay > 0 else 0
        # Timers are served between callbacks, so that a crowd cannot delay a deadline.
        ready, inbox = self.system.poll(timeout), self.inbox
        for callback in ready:
            callback()
            self._fire_timers()
        for _ in range(len(inbox)):
            inbox.popleft()()
            self._fire_timers()
        if not ready:
            self._fire_timers()
        if self._queries and not self._searching:
            self._start_search()

    def _fire_timers(self) -> None:
        now = self._now()
        while self._heap and self._heap[0][0] <= now:
            callback = self._timers.pop(heappop(self._heap)[1], None)
            if callback is not None:
                callback()

    def _start_search(self) -> None:
        batch, self._queries = self._queries, []
        self._searching = True
        try:
            self.host.run_search(partial(self._search, batch))
        except RuntimeError as error:  # No thread to be had, as beside a fork bomb.
            self._answer(batch, [error] * len(batch))

    def _search(self, batch: list[tuple[Query, Answer]]) -> None:
        findings: list[SearchResult | Exception]
        try:
            findings = [*self.system.search([query for query, _ in batch])]
        except Exception as error:
            findings = [error] * len(batch)
        self.host.post(partial(self._answer, batch, findings))

    def _answer(
        self, batch: list[tuple[Query, Answer]], findings: list[SearchResult | Exception]
    ) -> None:
        self._searching = False
        for (_, answer), finding in zip(batch, findings, strict=True):
            answer(finding)
            self._fire_timers()

    def abort(self, error: BaseException) -> None:
        """The loop cannot be trusted to turn again: end every run by force."""
        while self.inbox or self.runs:
            try:
                if self.inbox:
                    self.inbox.popleft()()
                else:
                    self.runs.pop().abort(error)
            except Exception as later:
                error.add_note(f"and while cleaning up: {later!r}")
        self._queries.clear()
        self._timers.clear()
