"""A run as the engine is asked for it: checked, and with every default filled in.

A plan never changes, so any thread may read it.
"""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from cuprum._core.timeouts import Limit

MARK_VARIABLE = "CUPRUM_RUNS"
"""Lists the ids of the runs that a process descends from, so that it can be found anywhere."""


class Route(Enum):
    """What a descriptor of a child leads to. Each says what a connection's ``number`` means."""

    DEVNULL = auto()
    INHERIT = auto()
    """Our own standard stream of that number."""
    DESCRIPTOR = auto()
    """That descriptor of the caller's."""
    FILE = auto()
    """That entry of ``Plan.files``."""
    FROM_PIPE = auto()
    """The read end of the pipe into that stage."""
    TO_PIPE = auto()
    """The write end of the pipe into that stage."""
    OUTPUT = auto()
    """The write end of that entry of ``Plan.outputs``."""
    PTY = auto()
    """The run's pseudo-terminal, which we read as the first entry of ``Plan.outputs``."""


class Connection(NamedTuple):
    """One entry of a stage's table of descriptors."""

    route: Route
    number: int = 0


class FilePlan(NamedTuple):
    """A file that the launch opens."""

    stream: str
    """The option that named it. Only ``"stdin"`` is read."""
    path: str
    append: bool = False
    atomic: bool = False
    relayed: bool = False
    """Whether the caller's side writes it, with what it reads from a pipe."""


class OutputPlan(NamedTuple):
    """A pipe that we read."""

    stream: str
    """``"stdout"`` or ``"stderr"``."""
    stage: int
    captured: bool


class StagePlan(NamedTuple):
    """One process to spawn."""

    argv: tuple[str, ...]
    shown: tuple[str, ...]
    """``argv`` with its secrets masked."""
    cwd: str | None
    env: Mapping[str, str]
    """The whole environment, our mark included."""
    shell: bool
    descriptors: Mapping[int, Connection]


class Allowed(NamedTuple):
    """The programs that one scope lets start."""

    programs: tuple[str, ...]
    env: Mapping[str, str]
    """The environment in which they are looked up."""


class Plan(NamedTuple):
    """One run."""

    run_id: str
    stages: tuple[StagePlan, ...]
    files: tuple[FilePlan, ...]
    outputs: tuple[OutputPlan, ...]
    allowed: tuple[Allowed, ...]
    max_output: int | None
    keep: tuple[int, int] | None
    terminal: bool
    observed: bool
    budget: Callable[[], Limit | None] | None
    secrets: frozenset[str]
    codec: tuple[str, str]
    """The encoding and the error handler."""
