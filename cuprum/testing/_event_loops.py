"""``World.run``: an asyncio or trio event loop whose clock is the world's.

Both kinds of loop ask an object of our choosing before they sleep: asyncio its selector, and trio
its clock. Ours never let them sleep. They call ``Pacer.idle``, which moves the world on, and then
have the loop look again. The libraries that offer a virtual loop own its clock, and jump to the
loop's next timer. Here the clock is the world's, and has to stop for whatever a simulated process
does before that.
"""

import asyncio
import math
import selectors
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, TypeVar, cast

import anyio
import psutil

from cuprum._host.threads import do_nothing
from cuprum.testing._faults import Interrupt
from cuprum.testing._real import real_pause, unsimulated
from cuprum.testing._virtual import PATIENCE, VirtualEngine

T = TypeVar("T")
_NEVER = 2**23
"""An asyncio timer beyond this many seconds, or 97 days, never fires. asyncio adds a nanosecond to
the time when it looks for timers that are due, and a float much larger than this would lose
that."""
_MOST_TICKS = 50_000
"""So many of the loop's timers in a row, while nothing is due in the world, count as a hang.
Otherwise a task that only ticks, such as a progress display, would keep a stuck world going for
ever."""
_MOST_HANGS = 5
"""After this many hangs, the tasks are taken to be beyond cancelling, and the loop is abandoned."""


class Pacer:
    """Runs one async function, and decides when virtual time may pass meanwhile."""

    def __init__(self, engine: VirtualEngine) -> None:
        self.engine = engine
        self.jobs: set[asyncio.Future[Any]] = set()
        """The unfinished calls of ``run_in_executor``."""
        self.ignored: set[object] = set(threading.enumerate())
        """What does not count as work in progress: older threads, the idle threads of pools, and
        whatever we have waited for in vain."""
        self._quiet_since = time.monotonic()
        """When the world last acted, or the real work in progress last changed."""
        self._ticks = 0
        self._unsure: set[object] = set()
        self._hangs: list[AssertionError] = []

    def run(self, main: Callable[[], Awaitable[T]], backend: str) -> T:
        async def cancellable() -> T:
            self._limiter = anyio.to_thread.current_default_thread_limiter()
            with anyio.CancelScope() as scope:
                task = asyncio.current_task() if backend == "asyncio" else None
                self._cancel: Callable[[], object] = (task or scope).cancel
                return await main()
            raise Interrupt

        if backend not in ("asyncio", "trio"):
            raise ValueError(f"backend must be 'asyncio' or 'trio', not {backend!r}")
        outer, self.engine.loop_thread = self.engine.loop_thread, threading.get_ident()
        try:
            if backend == "asyncio":
                with asyncio.Runner(loop_factory=partial(_AsyncioLoop, self)) as runner:
                    return runner.run(cancellable())
            trio = unsimulated(import_module, "trio")  # Its import may run ``ldconfig``.
            clock = _TrioClock(self)
            return cast(T, trio.run(cancellable, clock=clock, instruments=[clock]))
        finally:
            self.engine.loop_thread = outer
            if self._hangs:
                raise self._hangs[0]

    def idle(self, timeout: float, earlier: list[threading.Thread]) -> None:
        """Take one step, since no task can. The loop's next timer is ``timeout`` seconds away.

        ``earlier`` has the threads that were alive before the loop last looked for work. One that
        has ended since may have left work that the loop has not seen, so it still counts.
        """
        engine = self.engine
        timer = None if timeout == math.inf else engine.now() + max(round(timeout * 1e9), 1)
        if engine.take_interrupt():
            self._cancel()
        elif engine.turn():
            self._quiet_since, self._ticks = time.monotonic(), 0
        elif timeout != 0 and not self._wait_for_real_work(timer, earlier):
            self._ticks += engine.next_due() is None
            if self._ticks > _MOST_TICKS or not engine.move_on(timer):
                self._end_hang()

    def _wait_for_real_work(self, timer: int | None, earlier: list[threading.Thread]) -> bool:
        """If a thread or a real process is at work, pause for a moment and return True."""
        engine = self.engine
        jobs = {*self.jobs, *self._limiter.statistics().borrowers}
        popens = [each for _, each in engine.system.dispatcher.popens if each.returncode is None]
        # We cannot tell whether these are working. A thread may be idle, a job may be queued behind
        # those that wait for a run, and nobody may be about to reap a process that has exited.
        threads = [each for each in earlier + threading.enumerate() if not each.daemon]
        unsure = {*jobs, *threads, *popens} - self.ignored
        has_process = any(_is_running(each.pid) for each in popens)
        if has_process or unsure != self._unsure:
            self._quiet_since, self._unsure = time.monotonic(), unsure
        is_patient = time.monotonic() - self._quiet_since < PATIENCE
        is_sure = has_process or (jobs and not engine.sleepers)
        if not is_sure and not (is_patient and len(unsure) > len(engine.sleepers)):
            self.ignored |= set() if is_patient else unsure
            return False
        # A real process is on the real clock. For a thread the clock stands still, but not for
        # good, since that thread may itself be waiting for a task's timer.
        later = engine.now() + real_pause()
        if has_process or not is_patient:
            engine.move_on(min(later, timer or later))
        return True

    def _end_hang(self) -> None:
        """Get the tasks to end. Killing the processes also ends the waits that are shielded."""
        self._ticks = 0
        self._hangs.append(self.engine.note_hang())
        if len(self._hangs) > _MOST_HANGS:
            raise self._hangs[0]
        self._cancel()
        self.engine.system.close()


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class _Selector(selectors.DefaultSelector):
    pacer: Pacer

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        threads = threading.enumerate()
        if not (ready := super().select(0)):
            self.pacer.idle(math.inf if timeout is None else timeout, threads)
        return ready


class _AsyncioLoop(asyncio.SelectorEventLoop):
    def __init__(self, pacer: Pacer) -> None:
        selector = _Selector()
        selector.pacer = self._pacer = pacer
        super().__init__(selector)
        # A pool that is never full has no queued jobs, which would look like work in progress.
        self.set_default_executor(ThreadPoolExecutor(1000))

    def time(self) -> float:
        return self._pacer.engine.now() / 1e9

    def call_at(self, when: float, callback: Any, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        if when >= _NEVER:
            return asyncio.TimerHandle(when, callback, args, self)
        return super().call_at(when, callback, *args, **options)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        before = set(threading.enumerate())
        job = super().run_in_executor(executor, func, *args)
        self._pacer.ignored |= set(threading.enumerate()) - before
        self._pacer.jobs.add(job)
        job.add_done_callback(self._pacer.jobs.discard)
        return job


class _TrioClock:
    """A ``trio.abc.Clock``, which is also an instrument, to learn whether any task has run."""

    start_clock = staticmethod(do_nothing)

    def __init__(self, pacer: Pacer) -> None:
        self._pacer, self._has_run, self._threads = pacer, True, threading.enumerate()

    def before_task_step(self, task: object) -> None:
        self._has_run = True

    def current_time(self) -> float:
        return self._pacer.engine.now() / 1e9

    def deadline_to_sleep_time(self, deadline: float) -> float:
        # trio asks this before it looks for I/O. So it is idle only if no task has run since it
        # last asked, which shows that it then found none.
        if not self._has_run:
            self._pacer.idle(max(deadline - self.current_time(), 0), self._threads)
        self._has_run, self._threads = False, threading.enumerate()
        return 0
