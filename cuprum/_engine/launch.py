"""Spawns a run's stages. This is where a run may block, so it happens on a worker thread."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cuprum._engine.files import Withdrawn
from cuprum._engine.plan import Allowed, Plan
from cuprum._engine.system import CannotStart, Child, Obstacle, ProcessTree, System
from cuprum._engine.wiring import Wiring


class Spawn(NamedTuple):
    stage: int
    child: Child
    tree: ProcessTree
    wiring: Wiring


class NoSpawn(NamedTuple):
    stage: int
    error: BaseException


class Launch:
    def __init__(
        self,
        system: System,
        plan: Plan,
        hold_stage_pipes: bool,
        report: Callable[[Spawn | NoSpawn], None],
    ) -> None:
        self._system = system
        self._plan = plan
        self._hold_stage_pipes = hold_stage_pipes
        self._report = report
        self._unclaimed = [True]
        self._withdrawn = False
        self._stage = 0

    def withdraw(self) -> None:
        self._withdrawn = True
        if self._claim():  # It is still queued, perhaps behind thousands.
            self._report(NoSpawn(0, Withdrawn()))

    def run(self) -> None:
        if not self._claim():
            return
        wiring = Wiring(self._system, self._plan, lambda: self._withdrawn)
        tree: ProcessTree | None = None
        last: Spawn | NoSpawn | None = None
        try:
            programs = self._locate()
            self._stage = 0
            wiring.open(self._hold_stage_pipes)
            tree = self._system.new_tree(self._plan)
            for index, stage in enumerate(self._plan.stages):
                self._stage = index
                if last is not None:
                    self._report(last)
                if self._withdrawn:
                    raise Withdrawn
                if last is None:
                    for file in wiring.files.values():
                        file.begin()
                child = tree.spawn(stage, programs[index], wiring.stdio[index])
                last = Spawn(index, child, tree, wiring)
        except BaseException as error:
            if last is None:
                wiring.undo()
                if tree is not None:
                    tree.close()
            last = NoSpawn(self._stage, error.with_traceback(None))
        # Before the last report, so that the run cannot finish while we hold anything.
        wiring.close_their_ends()
        assert last is not None
        self._report(last)

    def _claim(self) -> bool:
        """True once only, whichever thread asks first."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False

    def _locate(self) -> list[str]:
        """Find every program first: a mistake in the last stage should not run the first."""
        plan = self._plan
        thoroughly = bool(len(plan.stages) > 1 or plan.stdout.file or plan.stderr.file)
        programs = []
        for index, stage in enumerate(plan.stages):
            self._stage = index
            program = self._system.locate(stage.argv[0], stage.env)
            for allowed in plan.allowed:
                self._check_allowed(program, allowed)
            self._system.check_spawnable(stage, program, thoroughly)
            programs.append(program)
        return programs

    def _check_allowed(self, program: str, allowed: Allowed) -> None:
        for name in allowed.programs:
            with suppress(CannotStart):
                if _place(self._system.locate(name, allowed.env)) == _place(program):
                    return
        reason = f"{program!r} is not among the allowed programs {list(allowed.programs)}"
        raise CannotStart(Obstacle.NOT_ALLOWED, reason, None, program)


def _place(program: str) -> tuple[str, str]:
    """``/bin/sh`` is ``/usr/bin/sh`` where ``/bin`` is a link, but two links to one binary
    (busybox) are two programs."""
    directory, name = os.path.split(os.path.normcase(program))
    return os.path.realpath(directory) if directory else "", name
