"""``Popen``, with a ``kill`` and a ``terminate`` that reach the child's descendants.

It does not use the engine: the pipes, the waits and the reaping are the standard class's own.
"""

import signal
import sys
from abc import ABCMeta
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any

from cuprum._host import native
from cuprum._system.engines import current_engine

if sys.platform == "win32":
    from cuprum._system.windows.descendants import Descendants

    _SIGKILL = signal.SIGTERM
else:
    from cuprum._system.posix.descendants import Descendants

    _SIGKILL = signal.SIGKILL


may_start: ContextVar[bool] = ContextVar("cuprum_may_start", default=False)
"""True while the simulator itself is starting a real process, which it would otherwise prevent."""


@cache
def standard_copy() -> ModuleType:
    """A private, unpatched copy of the standard module.

    The functions of the shared module may have been replaced, or redirected to ours.
    """
    return native.fresh_copy("subprocess")


@cache
def popen_extending(base: Any) -> Any:
    """Return our ``Popen`` class, derived from ``base``.

    ``base`` is the standard class, or the one that gevent or eventlet has put in its place. They
    may do that after we were imported, so our class is made on demand, once for each base.
    """
    if base.__module__ == "cuprum.subprocess":
        return base
    sigterm, sigkill = signal.SIGTERM, _SIGKILL  # These outlast our globals at shutdown.

    class Popen(base, metaclass=ABCMeta):  # type: ignore[misc]
        """:class:`subprocess.Popen`, but ``kill`` and ``terminate`` reach the whole tree."""

        __module__, __qualname__ = "cuprum.subprocess", "Popen"
        __descendants: Descendants | None = None
        __was_signalled = False

        @classmethod
        def __subclasshook__(cls, other: type) -> Any:
            """To ``isinstance``, a process that other code has started is still a ``Popen``."""
            return True if cls is Popen and base in other.__mro__ else NotImplemented

        def _execute_child(self, args: Any, *rest: Any) -> None:
            """Spawn the child, and begin to keep track of its descendants.

            The standard constructor calls this private method. By overriding it we leave the
            constructor alone, with its signature, its warnings and any patch of it.
            """
            if not current_engine().threaded and not may_start.get():
                raise AssertionError(
                    f"Popen({args!r}) would start a real process, and cannot be simulated "
                    "without simulate(subprocess=True)"
                )
            descendants = Descendants()
            super()._execute_child(args, *descendants.prepare(*rest))
            if self.pid is not None:  # A test may have replaced the spawn.
                try:
                    descendants.follow(self.pid)
                except BaseException:
                    # On Windows the child starts suspended, and would stay so for ever.
                    super().kill()
                    raise
                self.__descendants = descendants

        def terminate(self) -> None:
            """Send SIGTERM to the child and its descendants."""
            self.__signal_tree(super().terminate, sigterm)

        def kill(self) -> None:
            """Send SIGKILL to the child and its descendants."""
            self.__signal_tree(super().kill, sigkill)

        def __signal_tree(self, signal_child: Callable[[], None], number: int) -> None:
            """Signal the descendants too, if we should. ``signal_child`` is the standard method."""
            # At the very end of its shutdown, Python sets our globals to None, and then those of
            # the modules that we search with. A finalizer can still reach the child itself.
            descendants = None if Descendants is None else self.__descendants
            if descendants is None or descendants.is_inherited or self.__is_over(descendants):
                return signal_child()
            self.__was_signalled = True
            descendants.signal(number, signal_child, is_reaped=self.returncode is not None)

        def __is_over(self, descendants: Descendants) -> bool:
            """Whether the child has exited with 0 by itself, and nothing holds its pipes.

            Programs call ``kill`` in a ``finally``, and expect it to do nothing after a success. So
            we take whatever the child has left running for a daemon that they mean to keep.
            """
            if self.poll() != 0 or self.__was_signalled:
                return False
            pipes = (self.stdin, self.stdout, self.stderr)
            return not any(descendants.may_hold(pipe) for pipe in pipes if pipe is not None)

    return Popen
