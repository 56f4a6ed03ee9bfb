"""The ``Script``, which says step by step what a pretend program does.

A script can be acted out in two ways: by a simulated process (``_simulated.py``), or by a real one
(``_actor.py``). A new kind of step has to be added to both.
"""

import os
import signal as signals
import sys
from dataclasses import dataclass
from typing import Any

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._command.command import Command, cmd
from cuprum._options.checks import Duration, count, non_negative, of_type, signal_number
from cuprum.testing._actor import Step, argv_for

TRAITS = ("ignore_stop", "unkillable")
"""The steps that change how the process responds to signals, rather than do something."""
_NOT_FATAL = "SIGCHLD SIGCONT SIGINFO SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGWINCH"
HARMLESS_SIGNALS = {0} | {getattr(signals, name, 0) for name in _NOT_FATAL.split()}
"""The signals whose default action does not end a process."""


@dataclass(frozen=True, repr=False)
class Script:
    """The steps of a pretend program. Each method returns a new script with one more step.

    A script that reaches its end exits with code 0.
    """

    _steps: tuple[Step, ...] = ()

    def out(self, data: str | bytes) -> "Script":
        """Write to stdout. Text is written as UTF-8."""
        return self._then("out", _as_bytes(data))

    def err(self, data: str | bytes) -> "Script":
        """Write to stderr."""
        return self._then("err", _as_bytes(data))

    def sleep(self, duration: Duration) -> "Script":
        """Do nothing for a while."""
        return self._then("sleep", non_negative("duration", duration))

    def work(self, duration: Duration) -> "Script":
        """Keep a CPU core busy for a while. This counts as progress for ``idle_timeout``."""
        return self._then("work", non_negative("duration", duration))

    def use_memory(self, size: int) -> "Script":
        """Take ``size`` more bytes of memory, and keep them."""
        return self._then("use_memory", count("size", size))

    def hang(self) -> "Script":
        """Wait until a signal ends the program.

        In a real process, this and other endless steps give up after a minute.
        """
        return self._then("sleep", None)

    def exit(self, code: int = 0) -> "Script":
        """Exit with this code."""
        return self._then("exit", count("code", code, most=255))

    def die(self, signal: int) -> "Script":
        """End by this signal, like a program that crashes or is killed."""
        if (number := signal_number("signal", signal)) in HARMLESS_SIGNALS:
            raise ValueError(f"signal {number} does not end a process")
        return self._then("die", number)

    def expect(self, data: str | bytes) -> "Script":
        """Wait until ``data`` has arrived on stdin. If stdin ends first, exit with code 1."""
        return self._then("expect", _as_bytes(data))

    def write_file(self, path: PathArg, data: str | bytes) -> "Script":
        """Write a real file, even in a simulation. A relative path starts from ``cwd``."""
        name = os.fsencode(arguments.path("path", path))
        return self._then("write_file", name + b"\0" + _as_bytes(data))

    def ignore_stop(self) -> "Script":
        """Ignore every signal but SIGKILL from here on.

        If this is the script's last step, it applies from the start.
        """
        return self._then("ignore_stop", None)

    def unkillable(self) -> "Script":
        """Like :meth:`ignore_stop`, but ignore SIGKILL too. Only a simulated process can do
        this."""
        return self._then("unkillable", None)

    def copy_stdin(self) -> "Script":
        """Copy stdin to stdout until it ends."""
        return self._then("copy_stdin", None)

    def hold_pipes(self, duration: Duration = None) -> "Script":
        """Start a background child that keeps stdout and stderr open."""
        return self._then("hold_pipes", non_negative("duration", duration))

    def listen(self, port: int) -> "Script":
        """Accept connections on a loopback port from here on, for ``Process.ready``."""
        return self._then("listen", count("port", port, 1))

    def command(self) -> Command:
        """Make a command that acts out this script.

        It runs as a real process, or as a simulated one inside :func:`simulate`.
        """
        if ("unkillable", None) in self._steps:
            raise ValueError("a real process cannot be unkillable; give this script to world.on")
        if sys.platform == "win32" and any(name == "die" for name, _ in self._steps):
            raise ValueError("no signal ends a process on Windows; give this script to world.on")
        return cmd(*argv_for(steps_in_order(self)))

    def _then(self, name: str, value: bytes | int | None) -> "Script":
        # A member of an ``IntEnum`` could be neither marshalled nor pasted from its repr.
        return Script((*self._steps, (name, int(value) if isinstance(value, int) else value)))

    def __repr__(self) -> str:
        return "Script()" + "".join(f".{_as_call(*step)}" for step in self._steps)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis prints with this. It would otherwise show the fields of a dataclass."""
        printer.text(repr(self))


def _as_bytes(data: str | bytes) -> bytes:
    of_type("data", data, str | bytes, "str or bytes")
    return data.encode() if isinstance(data, str) else data


def _as_call(name: str, value: Any) -> str:
    """Return the method call that would add this step, for a script's ``repr``."""
    if value is None:
        return {"sleep": "hang()", "work": "work(None)"}.get(name, f"{name}()")
    if name in ("sleep", "work", "hold_pipes"):
        return f"{name}({value / 1e9!r})"
    if name == "write_file":
        path, _, data = value.partition(b"\0")
        return f"{name}({os.fsdecode(path)!r}, {data!r})"
    return f"{name}({value!r})"


def steps_in_order(script: Script) -> tuple[Step, ...]:
    """The steps to act out, with any final ``ignore_stop`` or ``unkillable`` moved first.

    In ``hang().ignore_stop()`` the last step would otherwise never be reached.
    """
    end = len(script._steps)
    while end and script._steps[end - 1][0] in TRAITS:
        end -= 1
    return script._steps[end:] + script._steps[:end]
