"""The background thread that looks after running commands, and how it is started and retired.

One thread, the *supervisor*, serves all the runs of the process. It runs a small event loop
(``loop.py``), which reads their pipes, notices exits and keeps their deadlines. The first run
starts the thread. The thread exits, or *retires*, once it has had no run for ``LINGER``, so a
program that is not running commands has no thread or descriptor of ours. Callers reach the
supervisor through an ``Engine``, which a simulation can replace.

No lock guards any of this. A signal handler or a finalizer may start a run at any point, and would
deadlock on a lock that its own thread held. Where two threads race, the order of their steps keeps
them safe instead: see ``Loop.post``, ``Supervisor._serve`` and ``_host/forks.py``.

All times and durations are nanoseconds on the system's monotonic clock.
"""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from cuprum._engine.launch import Launch
from cuprum._engine.loop import Loop, Supervised
from cuprum._engine.system import System
from cuprum._host import forks, native
from cuprum._host.threads import AsyncWakeup, Callback, Wakeup, start_raw_thread, try_in_raw_thread

LINGER = 200_000_000
"""How long an idle supervisor waits for another run before it retires."""
_LONGEST_WAIT_FOR_START = 100_000_000
_effective_user: Callable[[], int] = getattr(os, "geteuid", int)
"""Windows has no ``geteuid``, so there this is ``int``, which always returns 0."""


class Engine(Protocol):
    """Gives each new run a loop, and lets callers wait. Any thread may use it.

    ``ThreadedEngine`` is the real one. In a simulation, the callers turn the loop as they wait.
    """

    threaded: bool
    """True if runs make progress while nobody waits for them. It is False in a simulation, where
    the caller's side must not start threads either."""

    def now(self) -> int: ...

    def loop_for_new_run(self) -> Loop:
        """Return the loop that a new run should ask to join, by ``admit``."""

    def admit(self, loop: Loop, launch: Launch, run: Supervised) -> bool:
        """Add the run to the loop, and return whether the loop is sure to serve it.

        False means that the loop's supervisor has just retired. The caller then has to take the run
        out of ``loop.runs`` again, and ask for another loop.
        """

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        """Block until ``wakeup`` is notified or the time ``until`` comes. It may return early."""

    def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> Awaitable[None]: ...

    def catch_up(self) -> None:
        """Let a simulation do what is due, for a caller that checks on a run without waiting.

        A simulation otherwise moves only during waits, so such a caller would never see a change.
        """


class Supervisor:
    """One supervisor thread, with its loop. Once it has retired it is never started again.

    The new thread opens the loop's descriptors itself. Signal handlers run only on the main thread,
    so an exception from a handler cannot interrupt that work and leak a descriptor.
    """

    loop: Loop

    def __init__(self, new_system: Callable[[], System], living: "list[Supervisor]") -> None:
        """Start the thread, and wait until it has a loop.

        ``living`` is the engine's list of supervisors. The thread adds this supervisor to the list
        once the loop exists, and removes it as its very last step.
        """
        self.user = _effective_user()
        self._living = living
        self._thread_ids: list[int] = []
        """The kernel's ids for the supervisor's thread and for its latest two search threads."""
        start_raw_thread(partial(self._open, new_system), self._main)

    def is_busy(self) -> bool:
        """Whether there is a run to serve, or a temporary file to remove if this program dies."""
        return bool(self.loop.runs) or self.loop.system.has_temporaries()

    def is_gone_or_busy(self) -> bool:
        """Whether there is no more point in waiting for this supervisor to retire.

        Either its threads have exited, or it has been given work and has to stay.
        """
        if self in self._living:
            return self.is_busy()
        # The kernel goes on counting a thread for a moment after its Python code has ended, and
        # Python 3.12 and later warn at a fork if the kernel counts more than one thread.
        return not any(os.access(f"/proc/self/task/{each}", os.F_OK) for each in self._thread_ids)

    def _open(self, new_system: Callable[[], System]) -> None:
        self._thread_ids = [native.thread.get_native_id()]
        # If another thread forked between our opening a descriptor and our recording it, the forked
        # child would not know to close its copy. A launch has the same problem, so we use its
        # guard.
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
            loop.is_accepting = False
            while loop.runs:
                loop.end_by_force(error)
                native.time.sleep(0.001)
        finally:
            with suppress(OSError):
                loop.system.close()
            loop.threads.clear()
            self._living.remove(self)

    def _serve(self, loop: Loop) -> None:
        # Retiring races with a caller in ``ThreadedEngine.admit``. If each missed the other, a run
        # would be left in a loop that never turns again, and its caller would wait for ever.
        #
        # The caller first adds its run to ``loop.runs``, and then reads ``is_accepting``. We first
        # clear that flag, and then look at ``loop.runs`` once more, in the ``while`` condition. So
        # at least one side sees what the other has done. Either the caller finds that it needs
        # another supervisor, or we find its run and serve it. If both happen, the caller takes its
        # run out again and wakes us, and we retire then.
        #
        # ``retire_idle_supervisors`` clears the flag from another thread. That is safe for the same
        # reason: we leave only if we find no run after we have seen the flag cleared.
        while loop.is_accepting or self.is_busy():
            if self.is_busy():
                loop.turn(None)
                loop.used_at = loop.system.now()
            elif (left := loop.used_at + LINGER - loop.system.now()) > 0:
                loop.turn(left)
            else:
                loop.is_accepting = False

    def _in_background(self, task: Callback) -> None:
        """Run a search on a new thread, or on this thread if no more can be started.

        A search is slow on a machine with many processes, and would make the timers late.
        """
        threads = self.loop.threads

        def work() -> None:
            self._thread_ids.append(native.thread.get_native_id())
            # Keep the supervisor's id and the latest two. Each of the loop's two queues has one
            # search at a time, so older threads have finished theirs.
            del self._thread_ids[1:-2]
            threads.add(native.thread.get_ident())
            try:
                task()
            finally:
                threads.discard(native.thread.get_ident())

        if not try_in_raw_thread(work):
            task()


class ThreadedEngine:
    """The real engine. It hands runs to a supervisor, and starts a supervisor if there is none.

    There is nearly always one supervisor at most, because a caller that finds another thread
    starting one waits a moment for it. Without a lock, two callers can still start one each. That
    does no harm: each supervisor serves its own runs, and retires when it has none.
    """

    threaded = True
    now = staticmethod(native.time.monotonic_ns)

    def __init__(self, new_system: Callable[[], System]) -> None:
        self._new_system = new_system
        self._pid = os.getpid()
        self._living: list[Supervisor] = []
        """The supervisors whose threads are running. They add and remove themselves, so we iterate
        over a copy of the list wherever those threads may exist."""
        self._inherited: list[Supervisor] = []
        """Supervisors that a fork copied from the parent. See ``_start_afresh``."""
        self._has_started_afresh = False
        """Whether the parent's supervisors have been set aside since the latest fork. The pid
        cannot tell us that, since a child in a new pid namespace may have its parent's."""
        self._starting = (0, 0)
        """The thread that is starting a supervisor, and until when other threads wait for it."""

    def loop_for_new_run(self) -> Loop:
        # C code can fork without running Python's fork hooks. Then the pid is our only sign of it.
        if os.getpid() != self._pid:
            self._start_afresh()
        me = native.thread.get_ident()
        while True:
            for supervisor in self._living.copy():
                # A finalizer can call us on a supervisor's own thread, which cannot serve itself.
                usable = supervisor.loop.is_accepting and me not in supervisor.loop.threads
                # A supervisor's watcher process runs as the user who started it. If this program
                # has since given up its privileges, it must not go on using a watcher that has
                # them.
                if usable and supervisor.user == _effective_user():
                    return supervisor.loop
            (starter, until), now = self._starting, self.now()
            # If this very thread is the starter, we are a signal handler or a finalizer that has
            # interrupted it, and it cannot go on until we return. The time limit covers a starter
            # that raised, and so never reset ``_starting``.
            if starter == me or now >= until:
                break
            native.time.sleep(0.0002)
        self._starting = me, now + _LONGEST_WAIT_FOR_START
        loop = Supervisor(self._new_system, self._living).loop
        self._starting = 0, 0
        return loop

    def admit(self, loop: Loop, launch: Launch, run: Supervised) -> bool:
        # This races with the supervisor's retiring. The run has to be added before ``is_accepting``
        # is read: see ``Supervisor._serve``.
        loop.runs[launch] = run
        return loop.is_accepting and loop.pid == self._pid

    def wait(self, wakeup: Wakeup, until: int | None) -> None:
        wakeup.wait(None if until is None else (until - self.now()) / 1e9)

    def wait_async(self, wakeup: AsyncWakeup, until: int | None) -> Awaitable[None]:
        return wakeup.wait(None if until is None else (until - self.now()) / 1e9)

    def catch_up(self) -> None:
        """Real processes need no help."""

    def threads(self) -> list[int]:
        """Return the ids of all supervisor threads and their search threads."""
        return [ident for each in self._living.copy() for ident in each.loop.threads.copy()]

    def retire_idle_supervisors(self) -> None:
        """Have idle supervisors retire at once, and wait up to a second until their threads exit.

        A supervisor is skipped if we are on one of its own threads, which cannot wait for itself.
        """
        retiring = []
        for supervisor in self._living.copy():
            loop = supervisor.loop
            idle = loop.pid == os.getpid() and not supervisor.is_busy()
            if idle and native.thread.get_ident() not in loop.threads:
                retiring.append(supervisor)
                loop.is_accepting = False
                loop.system.wake()
        forks.wait_briefly(lambda: all(each.is_gone_or_busy() for each in retiring))

    def before_fork(self) -> None:
        """The hook that runs in the parent just before a fork, on the thread that is forking.

        A fork during this thread's own launch is ``Popen``'s. Its child is about to ``exec``, so it
        needs no preparation.
        """
        self._has_started_afresh = False
        if not forks.is_launching():
            # Forking a process that has threads is risky, and Python warns of it. A program with no
            # run in progress should not pay that price for an idle thread of ours.
            self.retire_idle_supervisors()
            forks.begin_fork()

    def after_fork_in_child(self) -> None:
        """The hook that runs in a forked child. It closes the child's copies of our descriptors.

        The runs belong to the parent. If the child kept their pipes open, a stage might never see
        the end of its input, and the watcher would not notice the parent's death.
        """
        if self._has_started_afresh:
            # A signal handler, a finalizer or an earlier hook has already started a run in this
            # child, so the supervisors in ``_living`` are the child's own. We retire them, because
            # if this is ``Popen``'s fork, ``Popen`` is about to close their descriptors.
            self.retire_idle_supervisors()
            return
        if forks.is_launching():
            return
        parent = forks.this_thread.forking_pid or os.getppid()
        for supervisor in self._living:
            loop = supervisor.loop
            # Close only what our direct parent opened. An older supervisor has come through a fork
            # that ran no hooks, and its descriptors' numbers may belong to other files by now.
            if loop.pid == self._pid == parent:
                for launch in loop.runs:
                    for function in launch.functions.values():
                        function.release()
                loop.system.forget([end for launch in loop.runs for end in launch.ends])
        self._start_afresh()

    def _start_afresh(self) -> None:
        """In a forked child, set the parent's supervisors aside. Their threads do not exist
        here."""
        # After a fork without hooks, the numbers of our descriptors may have passed to other files.
        # We keep the objects that own those numbers alive, so that no finalizer closes them.
        self._inherited += self._living
        self._living, self._pid, self._has_started_afresh = [], os.getpid(), True
        forks.forget()
