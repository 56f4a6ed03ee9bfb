"""The processes of one run: spawning its stages, and what is known of their descendants."""

import errno
import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from cuprum._engine.plan import Plan, StagePlan
from cuprum._engine.system import CannotStart, Obstacle, Stdio
from cuprum._system.posix import ancestry, spawn
from cuprum._system.posix.child import PosixChild
from cuprum._system.posix.descriptors import Descriptors
from cuprum._system.posix.exits import ExitWatch
from cuprum._system.posix.growth import STAGE_PIPE_SIZE, Growth
from cuprum._system.posix.lifeline import Lifelines
from cuprum._system.posix.programs import check_executable

if TYPE_CHECKING:
    import psutil


class Shared(NamedTuple):
    """The parts of the system that trees use."""

    descriptors: Descriptors
    exits: ExitWatch
    lifelines: Lifelines
    growth: Growth


class PosixTree:
    def __init__(self, plan: Plan, shared: Shared) -> None:
        self.mark = plan.run_id
        self.children: list[PosixChild] = []
        self.known: dict[int, psutil.Process] = {}
        """Descendants seen so far, which stay ours whatever they do next."""
        self._shared = shared
        self._began = time.monotonic(), time.time()
        self._ptys: list[int] = []
        self._closed = False
        self._modes = None
        self.on_terminal = plan.terminal
        if plan.terminal:
            from cuprum._system.posix.terminal import SavedModes

            self._modes = SavedModes(shared.descriptors)

    def age(self) -> float:
        """By the more generous clock: one stops during a suspend, the other can be set back."""
        return max(time.monotonic() - self._began[0], time.time() - self._began[1])

    def spawn(self, stage: StagePlan, program: str, stdio: Stdio) -> PosixChild:
        descriptors, exits, lifelines, growth = self._shared
        if stdio.pty is not None:
            # Closing our last copy hangs up on a child that has closed its own and still runs.
            self._ptys += descriptors.own(os.dup(stdio.pty))
        if stdio.joined and stdio.stdout is not None:
            growth.grow(stdio.stdout, STAGE_PIPE_SIZE, self.mark)
        if self._closed:
            self.close()
        lifeline = lifelines.take()
        try:
            pid = self._start(stage, program, stdio)
        except BaseException:
            lifeline.cut()
            raise
        lifeline.arm(pid if self.on_terminal else -pid)
        child = PosixChild(pid, not self.on_terminal, exits, lifeline, lifelines, self._note_strays)
        self.children.append(child)
        return child

    def _start(self, stage: StagePlan, program: str, stdio: Stdio) -> int:
        try:
            return spawn.start(stage, program, stdio, not self.on_terminal)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOEXEC, errno.EACCES, errno.E2BIG):
                raise
            check_executable(stage, program)
            reason = f"{program!r} cannot be executed: {error.strerror}"
            obstacle = (
                Obstacle.NOT_FOUND if error.errno == errno.ENOENT else Obstacle.NOT_EXECUTABLE
            )
            raise CannotStart(obstacle, reason, error.errno, program) from None

    def _note_strays(self, child: PosixChild) -> None:
        """Our signal may orphan a descendant that has no mark and that it does not reach."""
        for pid in ancestry.descendants_outside(child.pid):
            import psutil

            with suppress(psutil.Error):
                self.known[pid] = psutil.Process(pid)

    def close(self) -> None:
        self._closed = True
        self._shared.growth.refund(self.mark)
        while self._ptys:
            self._shared.descriptors.close(self._ptys.pop())
        if self._modes is not None:
            self._modes.restore()
