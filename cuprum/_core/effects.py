"""What the reducer asks the executor to do."""

from enum import IntEnum, auto
from typing import NamedTuple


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
