"""The thread that owns the processes. It starts on demand, and retires when idle or for a fork."""

import threading
import time
from collections.abc import Awaitable
from contextlib import suppress

from cuprum._engine.loop import Loop
from cuprum._engine.system import Callback, System
from cuprum._engine.wakeup import AsyncWakeup, Wakeup
from cuprum._engine.workers import Workers, join

LINGER = 200_000_000
BACKED_UP = 4
STALL = 50_000_000
FORK_PATIENCE = 1_000_000_000


class Supervisor:
    threaded = True

    def __init__(self, system: System) -> None:
        self.loop = Loop(system, self)
        self.now = system.now
        self.orphaned = False
        self._system = system
        # Reentrant, because a finalizer or a signal handler may post in the middle of a post.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._open = False
        self._forks = 0
        # A spawn mostly waits for the child's exec, so a second thread gets a crowd going sooner.
        self._spawner = Workers("cuprum-spawner", widest=2)
        self._searcher = Workers("cuprum-searcher", widest=1)
        self._stall_timer: int | None = None

    def post(self, message: Callback) -> None:
        if self.orphaned:
            return
        with self._lock:
            if not self._open:
                self._system.open()
                self._open = True
            if self._thread is None and not self._forks:
                self._start()
            self.loop.inbox.append(message)
            self._system.wake()
        if len(self.loop.inbox) > BACKED_UP and threading.current_thread() is not self._thread:
            # A thread that keeps dropping the GIL and taking it back starves all that wait for it.
            time.sleep(0.00001)

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        wakeup.wait(None if until is None else (until - self.now()) / 1e9)

    def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> Awaitable[None]:
        return wakeup.wait(None if until is None else (until - self.now()) / 1e9)

    def run_launch(self, task: Callback) -> None:
        self._spawner.submit(task)
        if self._stall_timer is None and len(self.loop.runs) > 1:
            self._watch_for_stall()

    def run_search(self, task: Callback) -> None:
        self._searcher.submit(task)

    def _watch_for_stall(self) -> None:
        begun = self._spawner.begun

        def check() -> None:
            self._stall_timer = None
            if self._spawner.waiting:
                if self._spawner.begun == begun and not self._forks:
                    with suppress(RuntimeError):  # No thread to be had now: try at the next check.
                        self._spawner.relieve()
                self._watch_for_stall()

        self._stall_timer = self.loop.call_at(self.now() + STALL, check)

    # The thread

    def _start(self) -> None:
        thread = threading.Thread(target=self._main, name="cuprum-supervisor", daemon=True)
        thread.start()
        self._thread = thread

    def _main(self) -> None:
        with self._lock:
            # A KeyboardInterrupt in _start leaves a thread that was never recorded.
            if self._thread is not threading.current_thread():
                return
        retired = False
        while not retired:
            try:
                self._serve()
            except BaseException as error:
                self._stall_timer = None
                self.loop.abort(error)
            retired = self._retire()

    def _serve(self) -> None:
        loop = self.loop
        for lane in (self._spawner, self._searcher):
            if lane.waiting:
                lane.relieve()
        while not self._forks:
            if loop.runs:
                loop.turn(None)
                continue
            idle_since = self.now()
            loop.turn(LINGER)
            if not loop.runs and self.now() - idle_since >= LINGER:
                return
        # A spawn in flight holds pipes that the forked child must not copy. Deadlines are kept
        # while it finishes.
        patience = self.now() + FORK_PATIENCE
        while not self._dismiss_lanes(0.002) and self.now() < patience:
            loop.turn(0)

    def _dismiss_lanes(self, seconds: float) -> bool:
        self._spawner.dismiss()
        self._searcher.dismiss()
        return self._spawner.join(seconds) and self._searcher.join(seconds)

    def _retire(self) -> bool:
        self._dismiss_lanes(0.002)
        with self._lock:
            if self._has_work() and not self._forks:
                return False
            if not self._has_work():
                self._open = False
                self._system.close()
            self._thread = None
            return True

    def _has_work(self) -> bool:
        return bool(
            self.loop.runs or self.loop.inbox or self._spawner.waiting or self._searcher.waiting
        )

    # Forks

    def suspend(self) -> None:
        """End our threads until ``resume``, so that a fork copies nothing in mid-change."""
        if self._spawner.owns_current_thread():
            return  # Our own spawn, on its way to exec.
        with self._lock:
            self._forks += 1
            thread = self._thread
            if thread is not None:
                self._system.wake()
        if thread is not None:
            join(thread, 2 * FORK_PATIENCE / 1e9)

    def resume(self) -> None:
        if self._spawner.owns_current_thread():
            return
        with self._lock:
            self._forks = max(self._forks - 1, 0)  # We may have been created during the fork.
            if self._open and self._thread is None and not self._forks:
                self._start()

    def after_fork_in_child(self) -> None:
        if not self._spawner.owns_current_thread():
            self.orphaned = True
            self._system.forget()
