"""The processes of one run: spawning its stages, and what is known of their descendants."""

import errno
from collections.abc import Callable
from functools import partial

from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import Callback, CannotStart, Descriptors, Obstacle
from cuprum._host.interrupts import ignoring, is_interruption
from cuprum._system import processes
from cuprum._system.posix.child import PosixChild, unreaped
from cuprum._system.posix.lifeline import Lifeline
from cuprum._system.posix.poller import Poller
from cuprum._system.posix.programs import check_executable
from cuprum._system.posix.spawn import Spawn
from cuprum._system.posix.terminal import SavedModes

_EXEC_ERRORS = (errno.ENOENT, errno.ENOEXEC, errno.EACCES, errno.E2BIG)


class PosixTree:
    """A launch adds the stages. The supervisor and its searches add to ``known``."""

    def __init__(
        self,
        plan: Plan,
        ends: list[int],
        null: int,
        poller: Poller,
        children_of: Callable[[int], list[int]],
        on_close: Callback,
    ) -> None:
        self.mark = plan.run_id
        self.on_terminal = plan.terminal
        self.began = processes.host.now()
        self.children: list[PosixChild] = []
        self.known: dict[int, float] = {}
        """Descendants seen so far, with their start times. They stay ours whatever they do."""
        self._ends = ends
        self._null = null
        self._poller = poller
        self._before_signal = partial(_note_descendants, children_of, self.known)
        self._on_close = on_close
        self._modes = SavedModes(ends) if plan.terminal else None
        self._spawning: tuple[int, Spawn, Lifeline] | None = None

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        spawn = Spawn(stage, program, not self.on_terminal)
        self._spawning = len(self.children), spawn, Lifeline(self._ends)
        try:
            spawn.start(*(self._null if end is None else end for end in descriptors.values()))
        except OSError as error:
            if is_interruption(error):
                raise
            self._spawning = None
            if error.errno not in _EXEC_ERRORS:
                raise
            check_executable(stage, program)
            reason = f"{program!r} cannot be executed: {error.strerror}"
            obstacle = (
                Obstacle.NOT_FOUND if error.errno == errno.ENOENT else Obstacle.NOT_EXECUTABLE
            )
            raise CannotStart(obstacle, reason, error.errno, program) from None
        self.recover()

    def recover(self) -> None:
        if self._spawning is None:
            return
        index, spawn, lifeline = self._spawning
        with ignoring(OSError):  # We cannot look, and so can do no more.
            if len(self.children) == index and (pid := spawn.find_pid(self.mark, unreaped)):
                lifeline.arm(pid if self.on_terminal else -pid)
                leads_group = not self.on_terminal
                self.children.append(
                    PosixChild(pid, leads_group, self._poller, self._before_signal, lifeline.untie)
                )
        self._spawning = None

    def close(self) -> None:
        self._on_close()
        if self._modes is not None:
            self._modes.restore()


def _note_descendants(
    children_of: Callable[[int], list[int]], known: dict[int, float], leader: int
) -> None:
    """Our signal may orphan a descendant that has no mark and that the signal does not reach."""
    waiting, seen = [leader], {leader}
    while waiting:
        for pid in set(children_of(waiting.pop())) - seen:
            seen.add(pid)
            waiting.append(pid)
            if entry := processes.host.entry(pid):
                known[pid] = entry.started
