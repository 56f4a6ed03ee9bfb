"""The simulated world, as its user sees it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from cuprum._command import arguments
from cuprum._command.arguments import Arg
from cuprum._command.command import Command
from cuprum._command.secrets import reveal
from cuprum._options import budget
from cuprum._options.budget import current_budget
from cuprum._options.checks import Duration, flag, nanoseconds, non_negative
from cuprum._system.engines import standing_in
from cuprum.testing._matching import Behaviour, Matching
from cuprum.testing._script import Script
from cuprum.testing._simulated import Call
from cuprum.testing._standard import serving_subprocess
from cuprum.testing._system import SimulatedSystem
from cuprum.testing._virtual import VirtualEngine


class World:
    """What :func:`simulate` yields."""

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
