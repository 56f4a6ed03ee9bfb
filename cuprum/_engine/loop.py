"""The supervisor's event loop, which serves descriptors, timers, messages and searches.

``supervisor.py`` has the thread that turns it. No lock guards it, so wherever another thread races
with the loop's own, a comment says which order of steps keeps them safe.

All times and durations are nanoseconds on the system's monotonic clock.
"""

import os
from collections import deque
from collections.abc import Callable, Container
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Protocol, TypeAlias

from cuprum._core.deadlines import overloaded_until
from cuprum._core.early_ending import SWEEP_GAP, is_swept_up
from cuprum._engine.launch import Launch
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Query, SearchResult, System
from cuprum._host.files import ready_among
from cuprum._host.threads import Callback

Answer: TypeAlias = Callable[[SearchResult | Exception], None]
"""Receives the result of a search for a run's processes, or the exception that the search
raised."""


class Supervised(Protocol):
    """What the loop needs to know of a run. ``Launcher`` is the usual implementation."""

    @property
    def shared(self) -> SharedRun: ...

    def read_inbox(self) -> None: ...

    def end_by_force(self, error: BaseException) -> None: ...


class _Searches:
    """A queue of queries for processes. Only one search at a time is made for each queue.

    Queries that arrive while the queue is ``busy`` wait, and all go into the next search.
    """

    def __init__(self) -> None:
        self.waiting: list[tuple[Query, Answer]] = []
        self.busy = False


class Loop:
    """An event loop for descriptors, timers, messages and searches.

    One thread calls ``turn`` again and again. Other threads may call ``post``,
    ``leave_unsupervised`` and ``keep_sweeping``, add and remove their own entries of ``runs`` and
    ``unsupervised``, and read ``threads``. Everything else is for the loop's thread alone.
    """

    def __init__(self, system: System, in_background: Callable[[Callback], object]) -> None:
        """``in_background`` runs a slow task, on another thread if it can."""
        self.system = system
        self.inbox: deque[Callback] = deque()
        self.runs: dict[Launch, Supervised] = {}
        self.is_accepting = True
        """Whether new runs may join. It is cleared for good when the supervisor retires."""
        self.unsupervised: dict[Supervised, tuple[int, int]] = {}
        """For each run that may end early: a descriptor that is readable while its caller has
        something to see, and the time by which we have to take the run over."""
        self.used_at = system.now()
        """When a run last needed the loop, even if the loop's thread never heard of that run."""
        self.overloaded_until = 0
        self._next_sweep = 0
        """When the next sweep is due, or 0 if none is."""
        self._with_news: Container[int] = ()
        """The descriptors that were readable at the latest sweep."""
        self.threads: set[int] = set()
        """The ids of the loop's own thread and of the threads that are searching for it. The
        garbage collector can run a finalizer on any of these. A run which that finalizer starts
        needs another loop, or the thread would be waiting for itself."""
        self.pid = os.getpid()
        self._in_background = in_background
        self._now = system.now
        self._heap: list[tuple[int, int]] = []
        self._timers: dict[int, Callback] = {}
        """The callbacks of the timers that are still set, by ticket. ``_heap`` orders the tickets
        by time, and may also hold tickets that have been cancelled."""
        self._set: dict[Callback, tuple[int, int]] = {}
        """The entry in ``_heap`` of each of those callbacks."""
        self._tickets = count()
        # The meter's samples and snapshots, its *measurements*, have a queue of their own. They
        # can be slow, and measuring one run must never hold up the clean-up of another.
        self._searches, self._measurements = _Searches(), _Searches()

    def post(self, message: Callback, delay: int = 0) -> None:
        """Have the loop's thread call ``message`` soon, or after ``delay``.

        Any thread or signal handler may do this. In a forked child it does nothing, since the
        loop's thread exists only in the parent.
        """
        if os.getpid() == self.pid:
            # Only the loop's own thread may set a timer, so a delay is a request to set one.
            later = partial(self.call_at, self._now() + delay, message) if delay else None
            # This races with the loop going to sleep in ``turn``. We append before we wake it, and
            # a wake-up that comes before the sleep still ends that sleep. In the other order, the
            # loop could wake, find nothing, and go back to sleep just before the append.
            self.inbox.append(later or message)
            self.system.wake()

    def leave_unsupervised(self, run: Supervised, descriptor: int, hand_over_at: int) -> None:
        """Have the sweeps take the run over if its caller falls behind."""
        self.unsupervised[run] = descriptor, hand_over_at
        # The caller is about to wait, so a sweep that is nearly due is best made now. At any other
        # time the two threads would hold each other up over the GIL.
        self.keep_sweeping(early_by=SWEEP_GAP // 4)

    def keep_sweeping(self, early_by: int = 0) -> None:
        """Make sure that the loop turns again soon. A string of runs seldom has to wake it."""
        # This races with ``_sweep``, which clears ``_next_sweep`` and then looks for a reason to go
        # on. We give the reason and then read that time, so one of us sees the other.
        self.used_at = now = self._now()
        if now >= self._next_sweep - early_by:
            self.post(self._sweep)

    def _sweep(self) -> None:
        """Take over the unsupervised runs that need it. See ``_core/early_ending.py``."""
        self._next_sweep = 0
        runs, now = self.unsupervised.copy(), self._now()
        self._next_sweep = now + SWEEP_GAP if runs or now < self.used_at + SWEEP_GAP else 0
        self.call_at(self._next_sweep or None, self._sweep)
        # A caller may have closed its descriptor by now. At worst we take over a run needlessly.
        earlier, with_news = self._with_news, ready_among([each for each, _ in runs.values()], 0)
        self._with_news = with_news
        for run, (descriptor, hand_over_at) in runs.items():
            if is_swept_up(hand_over_at, descriptor in with_news, descriptor in earlier, now):
                self.unsupervised.pop(run, None)
                run.read_inbox()
                self._fire_timers()

    def call_at(self, when: int | None, callback: Callback) -> None:
        """Set the one timer that this callback has, or cancel it if ``when`` is None.

        Removing an entry from the middle of a heap is slow. So an old entry stays, and the heap is
        rebuilt once most of its entries are old.
        """
        earlier, ticket = self._set.pop(callback, (None, -1))
        if when != earlier:
            self._timers.pop(ticket, None)
            if when is not None:
                self._timers[ticket := next(self._tickets)] = callback
                heappush(self._heap, (when, ticket))
        if when is not None:
            self._set[callback] = when, ticket
        if len(self._heap) > 2 * len(self._timers) + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self._timers]
            heapify(self._heap)

    def next_timer(self) -> int | None:
        """Return when the earliest timer is due, or None if no timer is set."""
        heap = self._heap
        while heap and heap[0][1] not in self._timers:
            heappop(heap)
        return heap[0][0] if heap else None

    def search(self, query: Query, answer: Answer) -> None:
        """Queue a search for a run's processes. ``answer`` is called later, on the loop's thread.

        A search may read every process on the machine, so queries that wait together share one.
        """
        queue = self._searches if query.measurement is None else self._measurements
        queue.waiting.append((query, answer))

    def turn(self, longest: int | None) -> None:
        """Wait until there is something to do, and then do it.

        The wait lasts for ``longest`` at most, if that is given. We then serve ready descriptors,
        posted messages and due timers, and start the searches that those have asked for.
        """
        timeout = longest
        if self.inbox:
            timeout = 0
        elif (when := self.next_timer()) is not None:
            delay = max(when - self._now(), 0)
            timeout = delay if longest is None else min(delay, longest)
        # Timers are served between callbacks, so that many busy runs cannot delay a deadline.
        for callback in self.system.poll(timeout):
            callback()
            self._fire_timers()
        # Messages that are posted meanwhile wait for the next turn, so that a stream of messages
        # cannot keep us from the descriptors.
        for _ in range(len(self.inbox)):
            self.inbox.popleft()()
            self._fire_timers()
        self._fire_timers()
        for queue in (self._searches, self._measurements):
            if queue.waiting and not queue.busy:
                batch, queue.waiting, queue.busy = queue.waiting, [], True
                self._in_background(partial(self._search, queue, batch))

    def _fire_timers(self) -> None:
        now = self._now()
        while self._heap and self._heap[0][0] <= now:
            due, ticket = heappop(self._heap)
            if (callback := self._timers.pop(ticket, None)) is not None:
                del self._set[callback]
                until = overloaded_until(due, self._now())
                self.overloaded_until = max(self.overloaded_until, until)
                callback()

    def _search(self, queue: _Searches, batch: list[tuple[Query, Answer]]) -> None:
        """Make one search for a batch of queries. This usually runs on a thread of its own, so it
        changes nothing in the loop, and hands its findings back through ``post``."""
        findings: list[SearchResult | Exception]
        try:
            findings = [*self.system.search([query for query, _ in batch])]
        except Exception as error:
            findings = [error] * len(batch)
        # Each answer is a message of its own, so that timers are served between them.
        self.inbox += map(partial, [answer for _, answer in batch], findings)
        self.post(partial(setattr, queue, "busy", False))

    def end_by_force(self, error: BaseException) -> None:
        """Kill every run, because the loop has raised and cannot be trusted to turn again.

        A run whose caller is still spawning stays in ``runs``, so call this until ``runs`` is
        empty.
        """
        self.inbox.clear()
        self._searches.waiting.clear()
        self._measurements.waiting.clear()
        self._timers.clear()
        self._set.clear()
        for run in self.runs.copy().values():
            try:
                run.end_by_force(error)
            except Exception as later:
                error.add_note(f"and while cleaning up: {later!r}")
