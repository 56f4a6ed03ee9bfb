"""A run that its caller may conclude without the supervisor.

``_core/early_ending.py`` explains the idea and makes the decisions. The run is launched in the
usual way, and its result is built in the usual way. Only what lies between is done here. An
exception may come at any point, so until the run has ended, each step leaves it fit to hand over.
"""

import sys

from cuprum._core import early_ending as core
from cuprum._core.early_ending import Move
from cuprum._core.state import Outcome
from cuprum._core.usage import Ledger
from cuprum._host import native, signals, threads
from cuprum._run.invocation import Invocation
from cuprum._run.launcher import Launcher
from cuprum._run.planning import PlannedRun
from cuprum._run.recording import Builder, builder
from cuprum._run.run import Run, active
from cuprum._run.waiting import Readable, Steps

if sys.platform == "linux":
    from cuprum._system.posix.exit_watch import ExitWatch, new_exit_watch
    from cuprum._system.posix.system import PosixSystem
    from cuprum._system.posix.watcher.process import is_worker


def is_available() -> bool:
    """Whether this program's runs may end early.

    Green threads need their hub to do the waiting. In a worker of ``multiprocessing``, the
    supervisor has to stop its watcher at the end of each run.
    """
    return sys.platform == "linux" and not threads.has_green_threads() and not is_worker()


class UnsupervisedRun(Invocation):
    """Launches a simple run and watches it. If it does not end early, a ``Run`` takes over.

    It has that chance only in ``from_start_to_result``, whose driver can wait for a descriptor.
    Only the thread or task that made the call uses it, except that any may ask for the ``Run``.
    """

    def __init__(self, planned: PlannedRun, on_event_loop: bool) -> None:
        self._launcher = launcher = Launcher(planned, on_event_loop, [])
        self.engine, self.listeners = launcher.engine, launcher.listeners
        self._runs: list[Run] = []
        self._has_ended_early = False
        """Once this is set the run cannot be handed over, since we are about to read its pipes."""

    def _run(self) -> Run:
        """The ``Run``. To build one changes nothing, so if several threads do, the first counts."""
        if not self._runs:
            self._runs.append(Run(self._launcher))
        return self._runs[0]

    def from_start_to_result(self) -> Steps[None]:
        launcher = self._launcher
        at = core.hand_over_time(launcher.timeout, launcher.first_budget, launcher.started_at)
        if at is not None and self.engine.threaded and (watch := self._launch()) is not None:
            try:
                yield from self._wait(watch, at)
            finally:
                launcher.loop.unsupervised.pop(launcher, None)
                watch.close()
        if self._has_ended_early:
            self._release()
        if self.result is None:
            yield from super().from_start_to_result()

    def _launch(self) -> "ExitWatch | None":
        """Spawn the process. Return a watch on it, unless anything stands in the way."""
        launcher, launch = self._launcher, self._launcher.launch
        if sys.platform == "linux" and launcher.register():
            # ``Run.begin`` says why we join the active runs before we look for a signal.
            active[launcher] = self._run
            is_launched = signals.signal_for_this_thread() is None and launcher.advance() is None
            if is_launched and launch.error is None and (children := launch.children):
                for end in launch.child_ends:
                    launch.system.close_end(end, launch.ends)
                # A request from another thread races with us. It has the supervisor claim the run
                # and then read this flag, whereas we set the flag and then look for an owner. So
                # either it learns that the launch has ended, or we hand over and tell it so.
                launcher.is_unsupervised = True
                pid, pipes = children[0].pid, launch.outputs.values()
                return new_exit_watch(pid, pipes, launcher.on_event_loop)
        return None

    def _wait(self, watch: "ExitWatch", hand_over_at: int) -> Steps[None]:
        """Watch the run until it has ended early, or has to be handed over."""
        launcher, launch, move = self._launcher, self._launcher.launch, Move.WAIT
        # A blocking caller has nothing else to do now, so it gets ready for the likeliest exit.
        success = not launcher.on_event_loop and core.ended_early(launch.plan.policy, 0, False)
        if_zero = builder(launcher, *success) if success else None
        while move is Move.WAIT and not launcher.owner:
            launcher.loop.leave_unsupervised(launcher, watch.descriptor, hand_over_at)
            if launcher.on_event_loop:
                yield Readable(watch.descriptor, hand_over_at)
            seconds = 0 if launcher.on_event_loop else (hand_over_at - self.engine.now()) / 1e9
            seen, now = watch.look(threads.limited(seconds)), self.engine.now()
            if native.os.getpid() != launch.host_pid:
                return  # We are a forked child, whom the ``Run`` will refuse.
            limits = len(watch.unread), launch.plan.max_output
            move, hand_over_at = core.next_move(seen, *limits, now, hand_over_at)
        # The process has exited by now, so no deadline depends on us while we own the run.
        if move is Move.CONCLUDE and launcher.claim(for_supervisor=False):
            self._conclude(watch, now, if_zero)

    def _conclude(self, watch: "ExitWatch", exited_at: int, if_zero: Builder | None) -> None:
        """Reap the process, and end the run if the reducer has nothing more to do.

        ``if_zero`` builds the result for an exit code of 0.
        """
        launcher, launch = self._launcher, self._launcher.launch
        exit = launch.children[0].reap()
        if exit is None or (ending := core.ended_early(launch.plan.policy, *exit[:2])) is None:
            return
        self._has_ended_early, (state, verdict), ledger = True, ending, Ledger({0: exit.rusage})
        kept = [(native.os.read(end, n) if n else b"", n, 0) for end, n in watch.unread.items()]
        if verdict.outcome is Outcome.SUCCEEDED:
            build = if_zero if if_zero and exit[:2] == (0, False) else builder(launcher, *ending)
            self.result = build(exited_at, kept, ledger)
        else:  # The ``Run`` knows which error to raise. We publish in the supervisor's place.
            for capture, (data, _, _) in zip(launcher.shared.captures, kept, strict=True):
                capture.add(data)
            launcher.shared.ledger = ledger
            launcher.shared.finish(state._replace(exited_at=exited_at), exited_at)

    def _release(self) -> None:
        """Free all that a run holds once it has ended early. It is safe to do this again."""
        launcher, launch = self._launcher, self._launcher.launch
        assert sys.platform == "linux" and isinstance(launch.system, PosixSystem) and launch.tree
        launch.system.close_ended(launch.ends)
        launch.tree.close()
        launcher.stop_following_budget()
        active.pop(launcher, None)
        launcher.loop.runs.pop(launch, None)
        launcher.loop.keep_sweeping()

    # The rest is left to the ``Run``.

    def _hand_over(self) -> Run:
        """Give the run up. The supervisor hears of that when the ``Run`` is next polled."""
        self._launcher.owner[None], self.view = True, self._run().view
        return self._run()

    def begin(self) -> None:
        run = self._hand_over()
        if not self._launcher.launch.children:
            run.begin()

    def poll(self) -> int | None:
        again, self.result = self._run().poll(), self._run().result
        return again

    def stop(self) -> None:
        self._run().stop()

    def error(self) -> BaseException | None:
        return None if self.view is None else self._run().error()

    def interrupt(self, interruption: BaseException) -> None:
        self._release() if self._has_ended_early else self._hand_over().interrupt(interruption)

    def until_stopped(self) -> Steps[None]:
        if not self._has_ended_early:
            yield from self._run().until_stopped()
            self.result = self._run().result

    def conclude_later(self) -> None:
        if not self._has_ended_early:
            self._run().conclude_later()
