"""``simulate`` and the ``World`` that it yields, which are the user's way into the simulator.

The second half of the file redirects the standard ``subprocess`` module to the simulator, for
``simulate(subprocess=True)`` and the ``cuprum_subprocess`` fixture.
"""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from cuprum._command import arguments
from cuprum._command.arguments import Arg
from cuprum._command.command import Command
from cuprum._command.secrets import reveal
from cuprum._options import budget
from cuprum._options.budget import current_budget
from cuprum._options.checks import Duration, flag, nanoseconds, non_negative
from cuprum._system.engines import standing_in
from cuprum.subprocess import _functions
from cuprum.testing._matching import Behaviour, Matching
from cuprum.testing._script import Script
from cuprum.testing._simulated import Call
from cuprum.testing._system import SimulatedSystem
from cuprum.testing._virtual import VirtualEngine


class World:
    """A simulated world, which :func:`simulate` yields. It holds the scripts and the clock."""

    def __init__(self) -> None:
        self._matching = Matching()
        self._system = SimulatedSystem(self._matching.match)
        self._engine = VirtualEngine(self._system)

    @property
    def now(self) -> float:
        """Virtual seconds since the world began."""
        return self._system.now() / 1e9

    @property
    def calls(self) -> list[Call]:
        """Every stage that was spawned, in order."""
        return list(self._system.calls)

    def on(self, *prefix: "Arg | Command", script: Behaviour | Sequence[Behaviour]) -> None:
        """Have commands that begin with ``prefix`` act ``script`` out.

        The longest prefix wins. A list of scripts is used one per call, and its last from then on.
        A function in place of a script is given the :class:`Call`, and returns the script.
        """
        scripts = list(script) if isinstance(script, Sequence) else [script]
        if not scripts or not all(isinstance(each, Script) or callable(each) for each in scripts):
            raise TypeError("script must be a Script, a function, or a list of at least one")
        self._add(prefix, scripts)

    def missing(self, program: Arg) -> None:
        """Have ``program`` raise :class:`~cuprum.ProgramNotFound`."""
        self._add([program], [])

    def advance(self, duration: Duration) -> None:
        """Let virtual time pass, as when the code under test is busy with something else."""
        length = non_negative("duration", duration)
        if length is None:
            raise ValueError("duration must be finite")
        self._engine.pass_time(length)

    def _add(self, prefix: Sequence[object], scripts: Sequence[Behaviour]) -> None:
        checked: list[arguments.Word] = []
        for index, each in enumerate(prefix):
            if isinstance(each, Command):
                checked += [arguments.word("an argument to match", word) for word in each.argv]
            else:
                checked.append(arguments.word(f"argument {index}", each))
        self._matching.add(tuple(map(reveal, checked)), tuple(map(str, checked)), scripts)


@contextmanager
def simulate(*, subprocess: bool = False) -> Iterator[World]:
    """Send every run in the process, from any thread or task, to a simulated world.

    The real reducer and executor drive it; only the operating system and the clock are pretend.

    With ``subprocess=True``, the standard module's ``run``, ``call``, ``check_call``,
    ``check_output``, ``getoutput`` and ``getstatusoutput`` go there too, however they were
    imported, and any other use of ``Popen`` raises ``AssertionError``.
    """
    flag("subprocess", subprocess)
    world = World()
    outer = current_budget.get()
    left = None if outer is None else nanoseconds("budget", outer.remaining())
    with standing_in(world._engine), ExitStack() as stack:
        # An enclosing budget runs on the real clock, so carry what is left to the virtual one.
        if outer is not None:
            stack.enter_context(budget.current_budget.set_to(budget.BudgetClock(left, None)))
        if subprocess:
            stack.enter_context(serving_subprocess())
        stack.callback(world._engine.shut_down)
        yield world


# Redirecting the standard ``subprocess`` module

_NAMES = ("run", "call", "check_call", "check_output", "getoutput", "getstatusoutput")
# These are saved at import, since a test may replace them with mocks before it simulates.
_ORIGINALS = {name: getattr(subprocess, name) for name in _NAMES}
_POPEN = subprocess.Popen

_blocks: list[object] = []
"""One token for each ``serving_subprocess`` block that is open. The first block to open patches the
module. Blocks may close in any order, so whichever closes last undoes the patches."""
_undo = ExitStack()


@contextmanager
def serving_subprocess() -> Iterator[None]:
    """Send the standard functions to the simulator, and refuse any other use of ``Popen``.

    The function objects are changed in place, which also covers code that has already done ``from
    subprocess import run``.
    """
    block = object()
    try:
        _blocks.append(block)
        if _blocks[0] is block:
            for name, function in _ORIGINALS.items():
                _redirect(function, getattr(_functions, name))
            for popen in {_POPEN, subprocess.Popen}:  # gevent puts another class there.
                if isinstance(popen, type) and "__init__" in vars(popen):
                    _change(popen, "__init__", _refuse)
        yield
    finally:
        _blocks.remove(block)
        if not _blocks:
            _undo.close()


def _redirect(function: Any, target: Callable[..., object]) -> None:
    """Make ``function`` call ``target``, by replacing its code.

    The new code runs with the globals of ``subprocess``, where it could not find the target. So the
    target is passed in as the default of a keyword argument.
    """

    def forward(*args: object, _served_by: Callable[..., object], **kwargs: object) -> object:
        return _served_by(*args, **kwargs)

    _change(function, "__kwdefaults__", {**(function.__kwdefaults__ or {}), "_served_by": target})
    _change(function, "__code__", forward.__code__)


def _change(owner: object, name: str, value: object) -> None:
    """Set an attribute, and arrange for ``_undo`` to restore it."""
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _refuse(self: object, args: object = None, *_: object, **__: object) -> NoReturn:
    """Stand in for ``Popen.__init__``, so that no real process is started by accident."""
    # This is an AssertionError because the code under test may well catch an OSError, and would
    # then hide the mistake in the test.
    raise AssertionError(
        f"Popen({args!r}) would start a real process; simulate(subprocess=True) serves only "
        f"{', '.join(_NAMES)}"
    )
