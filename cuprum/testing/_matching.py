"""Chooses the script that a simulated command acts out, from those given to ``World.on``."""

import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias
from unittest.mock import ANY

from cuprum._command import arguments
from cuprum._command.command import Command, spec_of
from cuprum._command.display import describe
from cuprum._command.secrets import reveal
from cuprum._engine.plan import StagePlan
from cuprum.testing._actor import PREFIX, parse
from cuprum.testing._script import Script
from cuprum.testing._simulated import Call

Behaviour: TypeAlias = Script | Callable[[Call], Script]
"""A script, or a function that is given the call and returns the script for it."""
Scripts: TypeAlias = deque[Behaviour] | None
"""The scripts that a command has yet to act out. A missing program has an empty list, and a command
that really runs has None."""


class _Rule(NamedTuple):
    words: list[arguments.Word | re.Pattern[str]]
    scripts: Scripts

    def matches(self, argv: Sequence[str]) -> bool:
        return len(argv) >= len(self.words) and all(
            word.fullmatch(given) if isinstance(word, re.Pattern) else reveal(word) == given
            for word, given in zip(self.words, argv, strict=False)
        )

    def precision(self) -> tuple[int, int]:
        return len(self.words), -sum(isinstance(word, re.Pattern) for word in self.words)


class Matching:
    """The scripts of one world, by the prefix of the commands that they stand in for."""

    def __init__(self) -> None:
        self._rules: list[_Rule] = []

    def add(self, prefix: Sequence[object], scripts: Scripts) -> None:
        given = [w for each in prefix for w in _words_of(each)]
        self._rules.insert(0, _Rule([_checked(*each) for each in enumerate(given)], scripts))

    def match(self, stage: StagePlan) -> Scripts:
        """Return the scripts of the best rule for the stage, or raise if there is no rule.

        The longest rule wins, and then the one with the most plain words. After that, one that
        names the program by its whole path beats one that has its base name, and a later one an
        earlier.
        """
        # A command from ``Script.command()`` carries its script in its arguments.
        if stage.argv[: len(PREFIX)] == PREFIX:
            return deque([Script(parse(stage.argv[len(PREFIX) :]))])
        program, *args = stage.argv
        if stage.is_subprocess_call and stage.popen["shell"] and len(args) == 2:
            # This is ``subprocess`` with ``shell=True``. Our own ``shell()`` adds "sh" as $0, so we
            # add it here too, for ``world.on(shell(...))`` to match both.
            args.append("sh")
        # ``Via.write_file`` runs a long script, and users know it by the short form that is shown.
        argvs = [program, *args], [os.path.basename(program), *args], stage.shown
        if found := [rule for argv in argvs for rule in self._rules if rule.matches(argv)]:
            return max(found, key=_Rule.precision).scripts
        known = ", ".join(describe([[*map(str, r.words)]]) for r in self._rules[::-1]) or "none"
        # This is an AssertionError because the code under test may well catch cuprum's own errors.
        raise AssertionError(f"no script matches {describe([stage.shown])}; the scripts: {known}")


def _words_of(given: object) -> Sequence[object]:
    return spec_of(given).shown or given.argv if isinstance(given, Command) else [given]


def _checked(index: int, word: object) -> arguments.Word | re.Pattern[str]:
    if isinstance(word, re.Pattern):
        return word
    return re.compile("(?s).*") if word is ANY else arguments.word(f"argument {index}", word)
