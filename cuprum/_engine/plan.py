"""A run as the engine is asked for it: checked, and with every default filled in."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from cuprum._core.timeouts import Limit

MARK_VARIABLE = "CUPRUM_RUNS"
"""Lists the ids of the runs that a process descends from, so that it can be found anywhere."""


class Route(Enum):
    PIPE = auto()
    PTY = auto()
    DEVNULL = auto()
    INHERIT = auto()
    FILE = auto()
    STDOUT = auto()


class FilePlan(NamedTuple):
    path: str
    append: bool = False
    atomic: bool = False


class InputPlan(NamedTuple):
    route: Route | int
    """An int is a descriptor of the caller's."""
    path: str = ""


class OutputPlan(NamedTuple):
    route: Route | int
    file: FilePlan | None = None
    """With a route other than FILE, it is opened for the caller's side to write."""
    captured: bool = False
    delivered: bool = False
    """Whether the caller's side gets each chunk as it arrives."""


class StagePlan(NamedTuple):
    argv: tuple[str, ...]
    shown: tuple[str, ...]
    """``argv`` with its secrets masked."""
    cwd: str | None
    env: Mapping[str, str]
    """Shared between runs, so it never changes, and ``marks`` is not in it."""
    marks: str
    shell: bool

    def marked_env(self) -> dict[str, str]:
        return {**self.env, MARK_VARIABLE: self.marks}


class Allowed(NamedTuple):
    programs: tuple[str, ...]
    env: Mapping[str, str]
    """The environment in which they are looked up."""


class Plan(NamedTuple):
    run_id: str
    stages: tuple[StagePlan, ...]
    stdin: InputPlan
    stdout: OutputPlan
    stderr: OutputPlan
    allowed: tuple[Allowed, ...]
    max_output: int | None
    keep: tuple[int, int] | None
    terminal: bool
    live: bool
    observed: bool
    budget: Callable[[], Limit | None] | None
    fed: bool
    sources: tuple[tuple[int, int], ...]
    """For each pipe that we read, its stream (0 for stdout, 1 for stderr) and its stage."""


@lru_cache(16)
def sources_of(stages: int, stdout: bool, stderr: bool) -> tuple[tuple[int, int], ...]:
    return ((0, stages - 1),) * stdout + tuple((1, stage) for stage in range(stages)) * stderr


def is_ours(route: Route | int) -> bool:
    """Whether we hold the other end."""
    return route is Route.PIPE or route is Route.PTY
