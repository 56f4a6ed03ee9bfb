"""What can happen to a run. Any event may come late, twice, or not at all."""

from typing import NamedTuple, TypeAlias

from cuprum._core.idle import Work
from cuprum._core.state import Outcome, Reach
from cuprum._core.timeouts import Limit


class Begun(NamedTuple):
    now: int


class Spawned(NamedTuple):
    """Stages are spawned in order, and the first brings all of our pipe ends with it."""

    now: int
    stage: int
    pid: int


class SpawnFailed(NamedTuple):
    """Neither this stage nor any later one will start."""

    now: int
    stage: int


class Exited(NamedTuple):
    """The stage has been reaped, so its pid may already be someone else's."""

    now: int
    stage: int
    returncode: int | None
    lingers: bool
    """Whether its process group may still have members."""


class OutputEnded(NamedTuple):
    now: int
    output: int
    complete: bool


class InputEnded(NamedTuple):
    """All input has been written, or nobody is left to read it."""

    now: int


class Tick(NamedTuple):
    now: int


class Cancelled(NamedTuple):
    now: int
    signal: int | None = None
    """Sent in place of the stop signal. 0 where the terminal has sent one already."""


class Stopped(NamedTuple):
    now: int


class Aborted(NamedTuple):
    """The run cannot go on: too much output, or an error on our side."""

    now: int
    cause: Outcome


class WaiterLeft(NamedTuple):
    now: int


class BudgetMoved(NamedTuple):
    now: int
    limit: Limit | None


class Sampled(NamedTuple):
    now: int
    active_at: int
    work: Work


class FoundProcess(NamedTuple):
    pid: int
    stage: int | None
    """The stage whose signals reach this process, if any does."""


class Searched(NamedTuple):
    now: int
    reach: Reach
    found: tuple[FoundProcess, ...] | None
    """Every live process within reach, stages included. None if the search failed."""


Event: TypeAlias = (
    Begun
    | Spawned
    | SpawnFailed
    | Exited
    | OutputEnded
    | InputEnded
    | Tick
    | Cancelled
    | Stopped
    | Aborted
    | WaiterLeft
    | BudgetMoved
    | Sampled
    | Searched
)
