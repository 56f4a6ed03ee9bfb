"""The thread that keeps the deadlines, and what callers need of it.

One thread, the *supervisor*, serves all the runs of the process. The first run starts it. It exits,
or *retires*, once it has had no run for ``LINGER``, so an idle host has no thread or descriptor of
ours. No lock guards any of this, because a signal handler or a finalizer may start a run at any
point, and would deadlock on a lock that its own thread held.
"""

import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Protocol, TypeAlias

from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Query, SearchResult, System
from cuprum._host import forks, native
from cuprum._host.threads import AsyncWakeup, Callback, Wakeup, start_raw_thread

# One turn of the engine: wait, then serve descriptors, messages, timers and searches.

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


LINGER = 200_000_000
_LONGEST_WAIT_FOR_START = 100_000_000
_effective_user: Callable[[], int] = getattr(os, "geteuid", int)


class Engine(Protocol):
    """Whoever turns the loops: real threads, or a simulated world. Any caller may use it."""

    threaded: bool
    """Whether runs go on while nobody waits. If not, the caller's side starts no threads either."""

    def now(self) -> int: ...

    def loop_for_new_run(self) -> Loop: ...

    def admit(self, loop: Loop, run: Supervised) -> bool:
        """False if that loop has just retired, so that another is needed."""

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        """Until it is notified or the time comes. It may return early."""

    def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> Awaitable[None]: ...

    def catch_up(self) -> None:
        """For a caller that looks without waiting. A simulated world moves only when it is told."""


class Supervisor:
    """One thread, with its loop. It retires for good when it has had no run for a moment.

    The thread opens its own descriptors, so an exception in the caller that starts it leaks none.
    """

    loop: Loop

    def __init__(self, new_system: Callable[[], System], living: "list[Supervisor]") -> None:
        self.accepting = True
        self.user = _effective_user()
        self._living = living
        self._thread_ids: list[int] = []
        start_raw_thread(partial(self._open, new_system), self._main)

    def is_busy(self) -> bool:
        return bool(self.loop.runs) or self.loop.system.has_temporaries()

    def is_gone_or_busy(self) -> bool:
        if self in self._living:
            return self.is_busy()
        # Python 3.12 and later warn at a fork if the system still counts another thread.
        return not any(os.access(f"/proc/self/task/{each}", os.F_OK) for each in self._thread_ids)

    def _open(self, new_system: Callable[[], System]) -> None:
        self._thread_ids = [native.thread.get_native_id()]
        # A fork in another thread must not come between our opening a descriptor and recording it,
        # or the forked child could not close its copy.
        forks.begin_launch(self)
        try:
            self.loop = Loop(new_system(), self._in_background)
            self.loop.threads.add(native.thread.get_ident())
            self._living.append(self)
        finally:
            forks.end_launch(self)

    def _main(self) -> None:
        loop = self.loop
        try:
            self._serve(loop)
        except BaseException as error:
            self.accepting = False
            while loop.runs:
                loop.end_by_force(error)
                native.time.sleep(0.001)
        finally:
            with suppress(OSError):
                loop.system.close()
            loop.threads.clear()
            self._living.remove(self)

    def _serve(self, loop: Loop) -> None:
        # Retiring races with a caller in ``admit``. If each missed the other, a run would be left
        # in a loop that never turns again. The caller adds its run and then reads ``accepting``,
        # while we clear ``accepting`` and then look for runs. So either the caller sees that it
        # needs another supervisor, or we see its run and serve it.
        retire_at = loop.system.now() + LINGER
        while self.accepting or self.is_busy():
            if self.is_busy():
                loop.turn(None)
                retire_at = loop.system.now() + LINGER
            elif (left := retire_at - loop.system.now()) > 0:
                loop.turn(left)
            else:
                self.accepting = False

    def _in_background(self, task: Callback) -> None:
        """A search is slow among many processes, so it gets a thread if one can be had."""
        threads = self.loop.threads

        def work() -> None:
            self._thread_ids.append(native.thread.get_native_id())
            del self._thread_ids[1:-2]  # A search and a sample can overlap, and no more.
            threads.add(native.thread.get_ident())
            try:
                task()
            finally:
                threads.discard(native.thread.get_ident())

        try:
            native.thread.start_new_thread(work, ())
        except RuntimeError:
            task()


class ThreadedEngine:
    """Hands runs to a supervisor, and starts one if need be.

    There is nearly always one at most. A caller that finds another starting one waits a moment for
    it. Should two be started even so, no harm is done, and the spare one soon retires.
    """

    threaded = True

    def __init__(self, new_system: Callable[[], System]) -> None:
        self._new_system = new_system
        self._pid = os.getpid()
        self._living: list[Supervisor] = []
        self._inherited: list[Supervisor] = []
        self._has_started_afresh = False
        """Whether the parent's supervisors have been set aside since the latest fork. The pid
        cannot tell us that, since a child in a new pid namespace may have its parent's."""
        self._starting = (0, 0)
        """The thread that is starting a supervisor, and until when other threads wait for it."""

    def now(self) -> int:
        return native.time.monotonic_ns()

    def loop_for_new_run(self) -> Loop:
        if os.getpid() != self._pid:  # A fork from C, which ran no hooks.
            self._start_afresh()
        me = native.thread.get_ident()
        while True:
            for supervisor in self._living.copy():
                # A finalizer can call us on a supervisor's own thread, which cannot serve itself.
                usable = supervisor.accepting and me not in supervisor.loop.threads
                # A host that has given up its privileges must not go on using a watcher with them.
                if usable and supervisor.user == _effective_user():
                    return supervisor.loop
            (starter, until), now = self._starting, self.now()
            if starter == me or now >= until:
                break
            native.time.sleep(0.0002)
        self._starting = me, now + _LONGEST_WAIT_FOR_START
        loop = Supervisor(self._new_system, self._living).loop
        self._starting = 0, 0
        return loop

    def admit(self, loop: Loop, run: Supervised) -> bool:
        loop.runs.add(run)
        return any(each.loop is loop and each.accepting for each in self._living.copy())

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        wakeup.wait(None if until is None else (until - self.now()) / 1e9)

    def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> Awaitable[None]:
        return wakeup.wait(None if until is None else (until - self.now()) / 1e9)

    def catch_up(self) -> None:
        """Real processes need no help."""

    def threads(self) -> list[int]:
        return [ident for each in self._living.copy() for ident in each.loop.threads.copy()]

    def retire_idle_supervisors(self) -> None:
        """Have idle supervisors give up their threads and descriptors now, not in a moment."""
        retiring = []
        for supervisor in self._living.copy():
            loop = supervisor.loop
            idle = loop.pid == os.getpid() and not supervisor.is_busy()
            if idle and native.thread.get_ident() not in loop.threads:
                retiring.append(supervisor)
                supervisor.accepting = False
                loop.system.wake()
        forks.wait_briefly(lambda: all(each.is_gone_or_busy() for each in retiring))

    def before_fork(self) -> None:
        self._has_started_afresh = False
        if not forks.is_launching():
            # A host with no run going should have no thread of ours when it forks.
            self.retire_idle_supervisors()
            forks.begin_fork()

    def after_fork_in_child(self) -> None:
        if self._has_started_afresh:
            # A signal handler, a finalizer or an earlier hook has made a run here already. If this
            # is Popen's fork, it is about to close the descriptors of that run's supervisor.
            self.retire_idle_supervisors()
            return
        if forks.is_launching():
            return
        parent = forks.forking_pid() or os.getppid()
        for supervisor in self._living:
            loop = supervisor.loop
            if loop.pid == self._pid == parent:
                for each in loop.runs:
                    for function in each.shared.launch.functions.values():
                        function.release()
                loop.system.forget([end for each in loop.runs for end in each.shared.launch.ends])
        self._start_afresh()

    def _start_afresh(self) -> None:
        # After a fork without hooks, the numbers of our descriptors may have passed to other
        # files. What owns them is kept, so that no finalizer closes them.
        self._inherited += self._living
        self._living, self._pid, self._has_started_afresh = [], os.getpid(), True
        forks.forget()
