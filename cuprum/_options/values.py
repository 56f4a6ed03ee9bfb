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
    """A file to send ``stdout`` or ``stderr`` to.

    With ``append=True``, the output is added to the end of the file. With ``atomic=True``, the file
    is replaced only if the run succeeds, and otherwise keeps its old content. You cannot use both.
    """

    path: str
    append: bool
    atomic: bool

    def __init__(self, path: PathArg, append: bool = False, atomic: bool = False) -> None:
        if flag("append", append) & flag("atomic", atomic):
            raise ValueError("a File cannot be both append and atomic")
        vars(self).update(path=arguments.path("a File's path", path), append=append, atomic=atomic)


@dataclass(frozen=True)
class Keep:
    """A value for the ``keep`` option, which says how much of each stream to capture.

    cuprum keeps the first ``head`` bytes and the last ``tail`` bytes, and counts the rest in
    :attr:`Result.dropped`.
    """

    head: int = 0
    tail: int = 0

    def __post_init__(self) -> None:
        count("head", self.head)
        count("tail", self.tail)


@dataclass(frozen=True)
class Pty:
    """A value for the ``pty`` option, which sets the pseudo-terminal's size and settings.

    With ``echo=True``, the input that you send also appears in the output, as typing does on a
    screen. With ``raw=True``, bytes pass both ways unchanged: there is no line editing, control
    keys have no effect, and line endings are not turned into CRLF.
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
    """A value for the ``limits`` option: the most that all the processes of a run may use together.

    Daemons count too. A field that is None sets no limit. ``Limits()`` limits nothing, but cuprum
    still measures the processes while they run, for :attr:`Result.usage`.
    """

    memory: int | None = None
    """The most resident memory, in bytes. Pages that several processes share count once, and
    unmodified pages of mapped files do not count."""
    cpu_time: Duration = None
    """The most CPU time, in seconds. It is the user and system time on all cores together, and
    includes that of processes which have already ended."""
    processes: int | None = None
    """The most processes that may be alive at once. Threads do not count."""

    def __post_init__(self) -> None:
        for name in ("memory", "processes"):
            if (value := getattr(self, name)) is not None:
                count(name, value, 1)
        if non_negative("cpu_time", self.cpu_time) == 0:
            raise ValueError("cpu_time must be more than zero")


@dataclass(frozen=True)
class Retry:
    """A value for the ``retry`` option, which runs a command again after a failure or a timeout.

    ``attempts`` is the most times that the command runs, including the first. Only the run's own
    timeouts lead to another attempt, and a budget that runs out does not. If you give ``when``,
    there is another attempt only if ``when(result)`` returns true.

    cuprum waits ``backoff`` seconds before the second attempt, and then doubles the wait each time,
    up to ``max_backoff``. If ``backoff`` is more than ``max_backoff``, every wait is ``backoff``.
    ``jitter``, from 0 to 1, is the share of each wait that is random: with 0.5, a wait of 8 seconds
    lasts between 4 and 8.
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
    """A line of output, as ``on_line`` gets it. It is a ``str`` that also says where it came
    from."""

    __slots__ = ("label", "stream")  # A dictionary for each line would double its cost.

    stream: Literal["stdout", "stderr"]
    """The stream that the line came from: ``"stdout"`` or ``"stderr"``."""
    label: str | None
    """The ``label`` of the run that wrote the line, or None."""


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
