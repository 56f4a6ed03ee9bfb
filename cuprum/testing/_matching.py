"""Which script a command gets."""

import errno
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from cuprum._command.display import describe
from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._engine.plan import StagePlan
from cuprum.testing._script import Script, script_of_command
from cuprum.testing._simulated import Call

Behaviour: TypeAlias = Script | Callable[[Call], Script]


class Matching:
    """The scripts of one world, by the prefix of the commands that they stand in for."""

    def __init__(self) -> None:
        self._scripts: dict[tuple[str, ...], deque[Behaviour]] = {}
        self._shown: dict[tuple[str, ...], tuple[str, ...]] = {}

    def add(
        self, prefix: tuple[str, ...], shown: tuple[str, ...], scripts: Sequence[Behaviour]
    ) -> None:
        """Register scripts for a prefix. An empty list makes the program count as missing."""
        self._scripts[prefix] = deque(scripts)
        self._shown[prefix] = shown

    def match(self, stage: StagePlan, starting: bool) -> Behaviour:
        """Find the script with the longest prefix. Only a ``starting`` stage uses one up."""
        if (own := script_of_command(stage.argv)) is not None:
            return own
        program, *args = stage.argv
        if stage.standard and stage.popen["shell"] and len(args) == 2:
            # shell() adds this as $0, so we must too for ``world.on(shell(...))`` to match.
            args.append("sh")
        for length in range(min(len(args), max(map(len, self._scripts), default=0)), -1, -1):
            for name in (program, os.path.basename(program)):
                if (scripts := self._scripts.get((name, *args[:length]))) is not None:
                    return _next_of(scripts, program, starting)
        if () in self._scripts:
            return _next_of(self._scripts[()], program, starting)
        known = ", ".join(describe([shown]) for shown in self._shown.values()) or "none"
        # The code under test may well catch our own errors, and so would hide this mistake.
        raise AssertionError(f"no script matches {describe([stage.shown])}; the scripts: {known}")


def _next_of(scripts: deque[Behaviour], program: str, starting: bool) -> Behaviour:
    if not scripts:
        reason = f"{program!r} was not found in PATH"
        raise CannotStart(SpawnFailure.NOT_FOUND, reason, errno.ENOENT, program)
    return scripts.popleft() if starting and len(scripts) > 1 else scripts[0]
