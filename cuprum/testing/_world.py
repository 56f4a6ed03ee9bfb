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
    """The simulation that ``with simulate()`` gives you.

    It holds the scripts that stand in for programs, and a simulated clock.
    """

    def __init__(self, faults: Iterable[Fault] = ()) -> None:
        self._dispatcher = Dispatcher(faults)
        self._system = SimulatedSystem(self._dispatcher)
        self._engine = VirtualEngine(self._system)

    @property
    def now(self) -> float:
        """The simulated seconds since the simulation began."""
        return self._system.now() / 1e9

    @property
    def calls(self) -> list[Call]:
        """A :class:`Call` for each stage that has been started, in order."""
        for call, process in self._dispatcher.popens:
            call.returncode = process.returncode
        return list(self._dispatcher.calls)

    @property
    def faults(self) -> list[Fault]:
        """The faults that have happened so far, in order."""
        return list(self._dispatcher.struck)

    def on(self, *prefix: Word, script: Behaviour | Sequence[Behaviour]) -> None:
        """Make the commands that begin with ``prefix`` act out ``script``.

        In the prefix, ``mock.ANY`` stands for any one argument, and a compiled regex stands for an
        argument that it matches in full. If several prefixes match, the longest wins. Among those
        of the same length, the one with the fewest such wildcards wins.

        If you give a list of scripts, each call uses the next one, and the last is then used for
        all further calls. If you give a function, it is called with the :class:`Call`, and returns
        the script.
        """
        scripts = list(script) if isinstance(script, Sequence) else [script]
        if not scripts or not all(isinstance(each, Script) or callable(each) for each in scripts):
            raise TypeError("script must be a Script, a function, or a list of at least one")
        self._dispatcher.matching.add(prefix, deque(scripts))

    def missing(self, program: Arg) -> None:
        """Make any attempt to run ``program`` raise :class:`~cuprum.ProgramNotFound`."""
        self._dispatcher.matching.add([program], deque())

    def pass_through(self, *prefix: Word) -> None:
        """Let the commands that begin with ``prefix`` really run.

        They are recorded in ``calls`` like any other. Such a command starts only once all its input
        has come, and the simulated clock follows real time while it runs.
        """
        self._dispatcher.matching.add(prefix, None)

    def run(self, main: Callable[[], Awaitable[T]], *, backend: str = "asyncio") -> T:
        """Run an async function, on ``"asyncio"`` or ``"trio"``, and return its value.

        The event loop uses the simulated clock, so its sleeps and timeouts take no real time. A
        wait that can never end raises ``AssertionError``.
        """
        return Pacer(self._engine).run(main, backend)

    def advance(self, duration: Duration) -> None:
        """Let simulated time pass, as when the code under test is busy with something else."""
        length = non_negative("duration", duration)
        if length is None:
            raise ValueError("duration must be finite")
        self._engine.pass_time(length)


@contextmanager
def simulate(*, subprocess: bool = False, faults: Iterable[Fault] = ()) -> Iterator[World]:
    """Simulate every command that your program runs during a ``with`` block.

    The block gives you a :class:`World`, and applies to all threads and tasks. cuprum's real logic
    still runs. Only the operating system and the clock are simulated.

    With ``subprocess=True``, the functions of the standard ``subprocess`` module are simulated too,
    however they were imported. For a ``Popen``, a real process acts out the script.

    Each of the ``faults`` makes one command go wrong. The ``KeyboardInterrupt`` or the cancellation
    that an ``"interrupt"`` fault causes goes no further than this block. The error for a wait that
    can never end, or for a command that has no script, is raised again as the block ends, even if
    the code under test has caught it.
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
