"""Chooses the script that a simulated command acts out, from those given to ``World.on``."""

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
"""A script, or a function that is given the call and returns the script for it."""


class Matching:
    """The scripts of one world, by the prefix of the commands that they stand in for."""

    def __init__(self) -> None:
        self._scripts: dict[tuple[str, ...], deque[Behaviour]] = {}
        self._shown: dict[tuple[str, ...], tuple[str, ...]] = {}
        """Each prefix with its secrets masked, for use in error messages."""

    def add(
        self, prefix: tuple[str, ...], shown: tuple[str, ...], scripts: Sequence[Behaviour]
    ) -> None:
        """Register scripts for a prefix. An empty list makes the program count as missing."""
        self._scripts[prefix] = deque(scripts)
        self._shown[prefix] = shown

    def match(self, stage: StagePlan, starting: bool) -> Behaviour:
        """Return the script whose prefix matches the most of the stage's arguments.

        A program matches by its full path or by its base name. ``starting`` is False when the
        launch is only checking that the stage could start, which must not use up one of a list of
        scripts.
        """
        # A command from ``Script.command()`` carries its script in its arguments.
        if (own := script_of_command(stage.argv)) is not None:
            return own
        program, *args = stage.argv
        if stage.is_subprocess_call and stage.popen["shell"] and len(args) == 2:
            # This is ``cuprum.subprocess`` with ``shell=True``. Our own ``shell()`` adds "sh" as
            # $0, so we add it here too, for ``world.on(shell(...))`` to match both.
            args.append("sh")
        for length in range(min(len(args), max(map(len, self._scripts), default=0)), -1, -1):
            for name in (program, os.path.basename(program)):
                if (scripts := self._scripts.get((name, *args[:length]))) is not None:
                    return _next_of(scripts, program, starting)
        if () in self._scripts:
            return _next_of(self._scripts[()], program, starting)
        known = ", ".join(describe([shown]) for shown in self._shown.values()) or "none"
        # This is an AssertionError because the code under test may well catch cuprum's own errors,
        # and would then hide the mistake in the test.
        raise AssertionError(f"no script matches {describe([stage.shown])}; the scripts: {known}")


def _next_of(scripts: deque[Behaviour], program: str, starting: bool) -> Behaviour:
    """Return the next script of a list. The last script is never used up, and so repeats."""
    if not scripts:
        reason = f"{program!r} was not found in PATH"
        raise CannotStart(SpawnFailure.NOT_FOUND, reason, errno.ENOENT, program)
    return scripts.popleft() if starting and len(scripts) > 1 else scripts[0]
