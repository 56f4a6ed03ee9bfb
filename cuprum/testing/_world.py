"""``simulate`` and the ``World`` that it yields, which are the user's way into the simulator."""

import asyncio
import re
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias, TypeVar

from cuprum._command.arguments import Arg
from cuprum._command.command import Command
from cuprum._options import budget
from cuprum._options.budget import current_budget
from cuprum._options.checks import Duration, flag, nanoseconds, non_negative
from cuprum._system.engines import standing_in
from cuprum.testing._dispatch import Dispatcher
from cuprum.testing._event_loops import Pacer
from cuprum.testing._faults import Fault, Interrupt
from cuprum.testing._matching import Behaviour
from cuprum.testing._script import Script
from cuprum.testing._simulated import Call
from cuprum.testing._standard import serving_subprocess
from cuprum.testing._system import SimulatedSystem
from cuprum.testing._virtual import VirtualEngine

T = TypeVar("T")
Word: TypeAlias = Arg | Command | re.Pattern[str]
_INTERRUPTIONS = Interrupt, asyncio.CancelledError
"""What an ``"interrupt"`` fault may raise in the code under test."""


class World:
    """A simulated world, which :func:`simulate` yields. It holds the scripts and the clock."""

    def __init__(self, faults: Iterable[Fault] = ()) -> None:
        self._dispatcher = Dispatcher(faults)
        self._system = SimulatedSystem(self._dispatcher)
        self._engine = VirtualEngine(self._system)

    @property
    def now(self) -> float:
        """Virtual seconds since the world began."""
        return self._system.now() / 1e9

    @property
    def calls(self) -> list[Call]:
        """Every stage that was spawned, in order."""
        for call, process in self._dispatcher.popens:
            call.returncode = process.returncode
        return list(self._dispatcher.calls)

    @property
    def faults(self) -> list[Fault]:
        """The faults that have struck so far, in order."""
        return list(self._dispatcher.struck)

    def on(self, *prefix: Word, script: Behaviour | Sequence[Behaviour]) -> None:
        """Have commands that begin with ``prefix`` act ``script`` out.

        ``mock.ANY`` in the prefix stands for any one argument, and a compiled regex for an argument
        that it matches in full. The longest prefix wins, and then the one with fewest of those.

        A list of scripts is used one per call, and its last from then on. A function in place of a
        script is given the :class:`Call`, and returns the script.
        """
        scripts = list(script) if isinstance(script, Sequence) else [script]
        if not scripts or not all(isinstance(each, Script) or callable(each) for each in scripts):
            raise TypeError("script must be a Script, a function, or a list of at least one")
        self._dispatcher.matching.add(prefix, deque(scripts))

    def missing(self, program: Arg) -> None:
        """Have ``program`` raise :class:`~cuprum.ProgramNotFound`."""
        self._dispatcher.matching.add([program], deque())

    def pass_through(self, *prefix: Word) -> None:
        """Have commands that begin with ``prefix`` really run. They are recorded like any other.

        Such a command starts once all its input has come, and the clock keeps real time while it
        runs.
        """
        self._dispatcher.matching.add(prefix, None)

    def run(self, main: Callable[[], Awaitable[T]], *, backend: str = "asyncio") -> T:
        """Run an async function, on ``"asyncio"`` or ``"trio"``, and return its value.

        The event loop's clock is the world's, so its sleeps and timeouts take no real time. A wait
        that can never end raises ``AssertionError``.
        """
        return Pacer(self._engine).run(main, backend)

    def advance(self, duration: Duration) -> None:
        """Let virtual time pass, as when the code under test is busy with something else."""
        length = non_negative("duration", duration)
        if length is None:
            raise ValueError("duration must be finite")
        self._engine.pass_time(length)


@contextmanager
def simulate(*, subprocess: bool = False, faults: Iterable[Fault] = ()) -> Iterator[World]:
    """Send every run in the process, from any thread or task, to a simulated world.

    The real reducer and executor drive it; only the operating system and the clock are pretend.

    With ``subprocess=True``, the standard module's functions go there too, however they were
    imported, and a ``Popen`` has its script acted out by a real process.

    Each of the ``faults`` strikes one command. The ``KeyboardInterrupt`` or the cancellation of an
    ``"interrupt"`` goes no further than this block. A hang or a command with no script is raised
    again as the block ends, even if the code under test has caught it.
    """
    flag("subprocess", subprocess)
    world = World(faults)
    outer = current_budget.get()
    left = None if outer is None else nanoseconds("budget", outer.remaining())
    try:
        with standing_in(world._engine), ExitStack() as stack:
            # An enclosing budget runs on the real clock, so carry what is left to the virtual one.
            if outer is not None:
                stack.enter_context(budget.current_budget.set_to(budget.BudgetClock(left, None)))
            if subprocess:
                stack.enter_context(serving_subprocess())
            stack.callback(world._dispatcher.end_popens)
            stack.callback(world._engine.shut_down)
            yield world
    except* _INTERRUPTIONS if any(each.kind == "interrupt" for each in world.faults) else ():  # noqa: B030
        pass
    finally:
        if world._dispatcher.failures and not isinstance(sys.exception(), KeyboardInterrupt):
            raise world._dispatcher.failures[0]
