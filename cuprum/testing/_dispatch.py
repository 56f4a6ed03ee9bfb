"""Decides what each stage of a world does: its script, as changed by the fault that strikes it."""

import errno
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from subprocess import Popen

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import StagePlan
from cuprum.testing._actor import Step
from cuprum.testing._faults import ALL, IN_PLACE_OF_THE_SCRIPT, Fault, struck
from cuprum.testing._matching import Matching, Scripts
from cuprum.testing._real import can_really_run, really_run
from cuprum.testing._script import Script, steps_in_order
from cuprum.testing._simulated import Call


class Dispatcher:
    """The rules and the faults of one world, and its record of what has happened."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.matching = Matching()
        self.asked: dict[int, StagePlan] = {}
        """Every stage that the world was asked to start, by the number that a ``Fault`` gives."""
        self.calls: list[Call] = []
        self.popens: list[tuple[Call, Popen[bytes]]] = []
        """The calls that came through ``Popen``, each with its real process."""
        self.struck: list[Fault] = []
        self.interrupting = threading.Event()
        """Set from the moment of an ``"interrupt"`` fault, until a waiter has been interrupted."""
        self.failures: list[AssertionError] = []
        """The hangs and other failures of the test that were raised into the code under test. That
        code may swallow them, so the world raises the first again as it ends."""
        self._counter = count()
        self._numbers: dict[int, int] = {}
        """The number of each stage, by the ``id`` of its environment. The launch may copy a stage
        to fill in its arguments, but the copy has the same environment, and no other stage has."""
        self._faults = list(faults)
        if not all(isinstance(each, Fault) for each in self._faults):
            raise TypeError(f"faults must be a list of Fault, not {faults!r}")

    def ask(self, stage: StagePlan) -> None:
        """Give the next number to a stage that the world is about to start."""
        self._numbers[id(stage.env)] = number = next(self._counter)
        self.asked[number] = stage

    def check(self, stage: StagePlan) -> Scripts:
        """Return the stage's scripts, or raise if it cannot start. ``ask`` has to come first."""
        with self._noting_failures():
            scripts = self.matching.match(stage)
        exists = can_really_run(stage) if scripts is None else scripts
        if self._strike(stage, ["missing"]) or not exists:
            reason = f"{stage.argv[0]!r} was not found in PATH"
            raise CannotStart(SpawnFailure.NOT_FOUND, reason, errno.ENOENT, stage.argv[0])
        return scripts

    def steps(self, stage: StagePlan, call: Call) -> Iterable[Step] | None:
        """The steps for a stage that is starting. A ``Popen`` that is to run as it is gets None."""
        scripts, kind = self.check(stage), self._strike(stage, self.kinds_for(stage))
        if kind in IN_PLACE_OF_THE_SCRIPT:
            return IN_PLACE_OF_THE_SCRIPT[kind]
        if scripts is None:
            real = really_run(stage, call)
            return struck(kind, real, self.interrupting.set) if stage.descriptors else None
        # The last script of a list is never used up, and so repeats.
        behaviour = scripts.popleft() if len(scripts) > 1 else scripts[0]
        with self._noting_failures():
            script = behaviour if isinstance(behaviour, Script) else behaviour(call)
        if not isinstance(script, Script):
            raise TypeError(f"the function for {call!r} must return a Script, not {script!r}")
        return struck(kind, steps_in_order(script), self.interrupting.set)

    def kinds_for(self, stage: StagePlan) -> list[str]:
        """The kinds of fault that can strike this stage.

        A ``Popen``, which is planned with no descriptors, is waited for on the real clock and out
        of our sight. So we could not tell a hang from a long timeout, or choose a moment to
        interrupt.
        """
        if stage.descriptors:
            return [kind for kind in ALL if kind != "disconnect" or stage.via is not None]
        is_scripted = self.matching.match(stage) is not None
        return ["fail", "missing"] + ["fail_after", "crash"] * is_scripted

    def end_popens(self) -> None:
        """Kill the real processes of ``Popen`` that are still running."""
        for _, process in self.popens:
            process.kill()
            process.wait()

    def _strike(self, stage: StagePlan, kinds: list[str]) -> str | None:
        """Note the stage's first fault of one of these kinds, if it has one, and return its
        kind."""
        for fault in self._faults:
            if fault.kind in kinds and fault.call == self._numbers[id(stage.env)]:
                self.struck.append(fault)
                return fault.kind
        return None

    @contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except AssertionError as error:
            self.failures.append(error)
            raise
