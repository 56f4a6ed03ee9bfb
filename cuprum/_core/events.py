"""The reducer's vocabulary: the events that it is given, and the effects that it returns."""

from enum import IntEnum, auto
from typing import NamedTuple, TypeAlias

from cuprum._core.deadlines import Deadline
from cuprum._core.idle import Work
from cuprum._core.limits import Use
from cuprum._core.state import CleanupScope, Outcome, RemoteEnd, StopReason

# What can happen to a run. Any event may come late, twice, or not at all.


class Begun(NamedTuple):
    """The caller wants the run to start."""

    now: int


class Spawned(NamedTuple):
    """A stage has started. They start in order, and all our pipes are open once the first has."""

    now: int
    stage: int
    pid: int


class SpawnFailed(NamedTuple):
    """Neither this stage nor any later one will start."""

    now: int
    stage: int
    may_have_started: bool = False
    """An exception cut the spawn short and lost the pid, so only a search can find the process."""


class Exited(NamedTuple):
    """The stage has been reaped, so its pid may already be someone else's."""

    now: int
    stage: int
    returncode: int | None
    lingers: bool
    """Whether its process group may still have members."""
    use: Use = Use()
    """The most that the tree is known to have used, counting this stage's final figures."""
    reader_left: bool = False
    """Whether the pipe that it writes to has no reader any more."""
    remote: RemoteEnd | None = None


class OutputEnded(NamedTuple):
    """A pipe that we read has reached its end, or (if not ``complete``) has been given up."""

    now: int
    output: int
    complete: bool


class InputEnded(NamedTuple):
    """All input has been written, or nobody is left to read it."""

    now: int


class Tick(NamedTuple):
    """The time that ``next_tick`` asked for has come."""

    now: int
    gone: tuple[int, ...] = ()
    """Killed strays that have died since the latest search."""


class Cancelled(NamedTuple):
    """The caller was cancelled or interrupted. A second one skips the rest of the grace."""

    now: int
    signal: int | None = None
    """Sent in place of the stop signal. It is 0 if the terminal has sent one already."""


class Stopped(NamedTuple):
    """The caller has no more use for a live process."""

    now: int
    reason: StopReason = StopReason.STOP_CALLED


class WindDown(NamedTuple):
    """As Stopped, but the process first gets ``grace`` in which to end by itself."""

    now: int
    reason: StopReason = StopReason.OUT_OF_GRACE


class Aborted(NamedTuple):
    """The run cannot go on: too much output, or an error on our side."""

    now: int
    cause: Outcome


class WaiterLeft(NamedTuple):
    """A wait on a detached run has given up, so the result is to be marked as late."""

    now: int


class BudgetMoved(NamedTuple):
    """The budget around the run was paused or resumed."""

    now: int
    limit: Deadline | None


class Sampled(NamedTuple):
    """The answer to SAMPLE: when the run was last active, and how much work it has done."""

    now: int
    active_at: int
    work: Work


class Measured(NamedTuple):
    """A run with limits has been sampled: the most that its tree is known to have used."""

    now: int
    use: Use


class FoundProcess(NamedTuple):
    """One process that a search found."""

    pid: int
    stage: int | None
    """The stage whose signals reach this process, if any does."""
    holds_output: bool | None = False
    """Whether it can still write to the run's stdout or stderr. None if the system cannot tell."""


class Searched(NamedTuple):
    """The answer to SEARCH."""

    now: int
    scope: CleanupScope
    found: tuple[FoundProcess, ...] | None
    """Every live process in that scope, stages included. None if the search failed."""
    unidentified: bool = False
    """Whether it met an orphan that may be the run's, and could not tell."""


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
    | WindDown
    | Aborted
    | WaiterLeft
    | BudgetMoved
    | Sampled
    | Measured
    | Searched
)


# What the reducer asks the executor to do.


class Action(IntEnum):
    """The kinds of effect."""

    LAUNCH = auto()
    """Spawn the stages in order. Answered by Spawned for each, up to a SpawnFailed."""
    WITHDRAW = auto()
    """Spawn no more stages."""
    TERMINATE = auto()
    KILL = auto()
    TERMINATE_STRAY = auto()
    KILL_STRAY = auto()
    SEARCH = auto()
    """Answered by Searched."""
    SAMPLE = auto()
    """Answered by Sampled."""
    FLUSH_OUTPUT = auto()
    """Read what the pipe holds now, and no more. Answered by OutputEnded."""
    CLOSE_OUTPUT = auto()
    CLOSE_WRITE_END = auto()
    CLOSE_READ_ENDS = auto()
    """Close our own read ends of the pipes that substituted stages write to. While we hold them, a
    reader that leaves early cannot make its producer fail with a broken pipe."""
    DISOWN = auto()
    """Let what is left of the stage's group outlive the run and the interpreter."""
    RELEASE = auto()
    """Free the handle by which we could kill the stage's group. It may still be reaped later."""
    FINISH = auto()


class Effect(NamedTuple):
    """One thing for the executor to do."""

    action: Action
    target: int = 0
    """The index of a stage or an output, or the pid of a stray."""
