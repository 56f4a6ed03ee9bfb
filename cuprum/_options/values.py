"""The constants and small classes that users pass as the values of options.

The functions at the end are the checks of ``keep``, ``pty`` and ``limits``. They are not in
``checks.py`` because they need these classes, which themselves use that module.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Final, Literal

from cuprum._command import arguments
from cuprum._command.arguments import PathArg
from cuprum._core.limits import ResourceLimits
from cuprum._engine.plan import PtyPlan
from cuprum._options.checks import Duration, callback, count, flag, non_negative, of_type, or_none
from cuprum._results.result import Result

_LARGEST_TERMINAL = 65535


class Stream(Enum):
    """The named places that a stream can go to."""

    CAPTURE = "CAPTURE"
    DEVNULL = "DEVNULL"
    INHERIT = "INHERIT"
    PIPE = "PIPE"
    STDOUT = "STDOUT"

    def __repr__(self) -> str:
        return f"cuprum.{self.name}"


CAPTURE: Final = Stream.CAPTURE
DEVNULL: Final = Stream.DEVNULL
INHERIT: Final = Stream.INHERIT
PIPE: Final = Stream.PIPE
STDOUT: Final = Stream.STDOUT


@dataclass(frozen=True)
class File:
    """A file for ``stdout`` or ``stderr``. An atomic one is replaced only by a successful run."""

    path: str
    append: bool
    atomic: bool

    def __init__(self, path: PathArg, append: bool = False, atomic: bool = False) -> None:
        if flag("append", append) & flag("atomic", atomic):
            raise ValueError("a File cannot be both append and atomic")
        vars(self).update(path=arguments.path("a File's path", path), append=append, atomic=atomic)


@dataclass(frozen=True)
class Keep:
    """Keep the first ``head`` and the last ``tail`` bytes of each stream, and count the rest."""

    head: int = 0
    tail: int = 0

    def __post_init__(self) -> None:
        count("head", self.head)
        count("tail", self.tail)


@dataclass(frozen=True)
class Pty:
    """The long form of ``pty=True``.

    With ``echo``, what is sent comes back in the output, as it would on a screen. With ``raw``,
    bytes pass both ways unchanged: no line editing, no control keys, and no CRLF.
    """

    rows: int = 24
    columns: int = 80
    echo: bool = False
    raw: bool = False

    def __post_init__(self) -> None:
        count("rows", self.rows, 1, _LARGEST_TERMINAL)
        count("columns", self.columns, 1, _LARGEST_TERMINAL)
        flag("echo", self.echo)
        flag("raw", self.raw)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The most that a run's whole tree may use, daemons included. None is no limit.

    ``Limits()`` limits nothing, but still has the tree sampled for :attr:`Result.usage`.
    """

    memory: int | None = None
    """Bytes of resident memory, without clean pages of files. Shared pages count once."""
    cpu_time: Duration = None
    """User and system time on all cores together, with that of processes that have ended."""
    processes: int | None = None
    """How many may be alive at once. Threads do not count."""

    def __post_init__(self) -> None:
        for name in ("memory", "processes"):
            if (value := getattr(self, name)) is not None:
                count(name, value, 1)
        if non_negative("cpu_time", self.cpu_time) == 0:
            raise ValueError("cpu_time must be more than zero")


@dataclass(frozen=True)
class Retry:
    """Run again after a failure or the run's own timeout, if ``when(result)`` allows.

    ``attempts`` counts the first. The wait before the second is ``backoff``, and then it doubles
    up to ``max_backoff``, though a larger ``backoff`` is kept. ``jitter``, from 0 to 1, is the
    share of each wait that is random: with 0.5, a wait of 8 seconds lasts between 4 and 8.
    """

    attempts: int
    backoff: Duration = 1
    when: Callable[[Result], object] | None = None
    max_backoff: Duration = 60
    jitter: float = 0

    def __post_init__(self) -> None:
        count("attempts", self.attempts, 1)
        if non_negative("backoff", self.backoff) is None:
            raise ValueError("backoff must be finite; 0 tries again at once")
        or_none(callback)("when", self.when)
        non_negative("max_backoff", self.max_backoff)
        if isinstance(self.jitter, bool) or not isinstance(self.jitter, int | float):
            raise TypeError(f"jitter must be a number, not {type(self.jitter).__name__}")
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"jitter must be from 0 to 1, not {self.jitter}")


class Line(str):
    """What ``on_line`` is given: a ``str`` that knows where it came from."""

    __slots__ = ("label", "stream")  # A dictionary for each line would double its cost.

    stream: Literal["stdout", "stderr"]
    label: str | None
    """The label of the run that wrote it."""


def keep_ends(name: str, value: object) -> tuple[int, int] | None:
    """Check the ``keep`` option, and convert it to the sizes of the head and the tail."""
    keep = of_type(name, value, Keep | None, "Keep(head=..., tail=...)")
    return None if keep is None else (keep.head, keep.tail)


def pty_modes(name: str, value: object) -> PtyPlan | None:
    """Check the ``pty`` option, and convert it to the engine's form. ``False`` becomes None."""
    of_type(name, value, bool | Pty, "True, False or Pty(...)")
    return PtyPlan(**vars(Pty() if value is True else value)) if value else None


def resource_limits(name: str, value: object) -> ResourceLimits | None:
    """Check the ``limits`` option, and convert it to the core's form, with time in nanoseconds."""
    if (most := of_type(name, value, Limits | None, "Limits(...)")) is None:
        return None
    return ResourceLimits(most.memory, non_negative("cpu_time", most.cpu_time), most.processes)
