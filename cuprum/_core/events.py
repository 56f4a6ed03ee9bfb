"""The events that the reducer is given, and the effects that it returns.

An *event* reports something that has happened to a run. Each one carries the time in ``now``,
because the reducer reads no clock. The reducer has to cope with any event coming late, twice or not
at all. An *effect* is something that the reducer asks the executor to do, and some effects are
answered by a later event.
"""

from enum import IntEnum, auto
from typing import NamedTuple, TypeAlias

from cuprum._core.deadlines import Deadline
from cuprum._core.idle import Work
from cuprum._core.limits import Use
from cuprum._core.state import CleanupScope, Outcome, RemoteEnd, StopReason

# Events


class Begun(NamedTuple):
    """The caller wants the run to start."""

    now: int


class Spawned(NamedTuple):
    """A stage has started.

    Stages start in order. By the time that the first has started, all of our pipes are open.
    """

    now: int
    stage: int
    pid: int


class SpawnFailed(NamedTuple):
    """Neither this stage nor any later one will start."""

    now: int
    stage: int
    may_have_started: bool = False
    """True if an exception interrupted the spawn before we had the pid. A process may then exist,
    which only a search can find."""


class Exited(NamedTuple):
    """The stage has been reaped, so its pid may already be someone else's."""

    now: int
    stage: int
    returncode: int | None
    lingers: bool
    """True if the stage's process group may still have members, such as background jobs."""
    use: Use = Use()
    """The most that the tree is known to have used, counting this stage's final figures."""
    reader_left: bool = False
    """True if the pipe that the stage writes to has no reader any more."""
    remote: RemoteEnd | None = None


class OutputEnded(NamedTuple):
    """We have finished reading one of the output pipes."""

    now: int
    output: int
    complete: bool
    """True if the pipe reached end of file, and False if we gave up on it before then."""


class InputEnded(NamedTuple):
    """All input has been written, or nobody is left to read it."""

    now: int


class Tick(NamedTuple):
    """The time that ``next_tick`` asked for has come."""

    now: int
    gone: tuple[int, ...] = ()
    """The pids of killed strays that have died since the latest search. On a busy machine the next
    search may come too late, and these would then be reported as survivors."""
    overloaded_until: int = 0
    """Until when the supervisor counts as overloaded. See ``deadlines.overloaded_until``."""


class Cancelled(NamedTuple):
    """The caller was cancelled or interrupted. A second such event skips the rest of the grace."""

    now: int
    signal: int | None = None
    """The signal to send in place of the stop signal, if any. It is 0, which sends nothing, if the
    processes have had a signal already, as when Ctrl-C is typed at a terminal that they share."""


class Stopped(NamedTuple):
    """The caller has no more use for a live process."""

    now: int
    reason: StopReason = StopReason.STOP_CALLED


class WindDown(NamedTuple):
    """Like ``Stopped``, but the process first gets ``grace`` in which to end by itself."""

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
    """The budget's new deadline, or None while it is paused."""


class Sampled(NamedTuple):
    """The answer to SAMPLE, from which ``idle.py`` decides whether the run has gone idle."""

    now: int
    active_at: int
    """The time of the latest output or heartbeat, or when our own reader last held the run up."""
    work: Work


class Measured(NamedTuple):
    """The meter has sampled a run that has resource limits."""

    now: int
    use: Use
    """The most that the tree is known to have used so far."""


class FoundProcess(NamedTuple):
    """One process that a search found."""

    pid: int
    stage: int | None
    """The index of the stage whose signals also reach this process, as they do if the two are in
    one process group. None if there is no such stage."""
    holds_output: bool | None = False
    """Whether it can still write to the run's stdout or stderr. None if the system cannot tell."""


class Searched(NamedTuple):
    """The answer to SEARCH."""

    now: int
    scope: CleanupScope
    """The scope that was searched. The run's own scope may have been widened in the meantime."""
    found: tuple[FoundProcess, ...] | None
    """Every live process in that scope, stages included. None if the search failed."""
    unidentified: bool = False
    """True if the search met an orphan and could not tell whether it belongs to the run."""


_FromTheStages: TypeAlias = Spawned | SpawnFailed | Exited | OutputEnded | InputEnded
_FromTheCaller: TypeAlias = Begun | Cancelled | Stopped | WindDown | Aborted | WaiterLeft
_FromLooking: TypeAlias = Sampled | Measured | Searched
Event: TypeAlias = _FromTheStages | _FromTheCaller | _FromLooking | Tick | BudgetMoved


# Effects


class Action(IntEnum):
    """The kinds of effect."""

    LAUNCH = auto()
    """Spawn the stages in order. Each is answered by Spawned, until one fails with SpawnFailed."""
    WITHDRAW = auto()
    """Spawn no more stages."""
    TERMINATE = auto()
    """Send the stop signal to a stage, and to its process group unless ``stages_only`` is set."""
    KILL = auto()
    TERMINATE_STRAY = auto()
    KILL_STRAY = auto()
    SEARCH = auto()
    """Find the live processes within the tree's scope. Answered by Searched."""
    SAMPLE = auto()
    """Find out whether the run has made progress, for its idle timeout. Answered by Sampled."""
    FLUSH_OUTPUT = auto()
    """Read what the pipe holds now, and no more. Answered by OutputEnded."""
    CLOSE_OUTPUT = auto()
    CLOSE_WRITE_END = auto()
    """Close our own write end of a pipe, so that the stage which reads it can see end of file."""
    CLOSE_READ_ENDS = auto()
    """Close our own read ends of the pipes that substituted stages write to. We hold those ends
    until then so that a reader which exits early cannot make the writer fail with a broken pipe."""
    DISOWN = auto()
    """Let what is left of the stage's process group outlive the run and the user's program."""
    RELEASE = auto()
    """Free the handle by which we could kill the stage's group. The stage may still be reaped
    later."""
    FINISH = auto()
    """The run is over, so the caller can have its result."""


class Effect(NamedTuple):
    """One thing for the executor to do."""

    action: Action
    target: int = 0
    """The index of a stage or of a pipe, or the pid of a stray, depending on the action."""
