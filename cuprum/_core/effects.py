"""What the reducer asks the executor to do."""

from enum import IntEnum, auto
from typing import NamedTuple


class Action(IntEnum):
    """The kinds of effect."""

    LAUNCH = auto()
    """Spawn the stages in order. Answered by Spawned for each, up to a SpawnFailed."""
    WITHDRAW = auto()
    """Spawn no more of them."""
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
    """Ours, of the substituted files. Until then, no reader can break one by leaving early."""
    DISOWN = auto()
    """Let what is left of the stage's group outlive the run and the interpreter."""
    RELEASE = auto()
    """Give up our hold on the stage."""
    FINISH = auto()


class Effect(NamedTuple):
    """One thing for the executor to do."""

    action: Action
    target: int = 0
    """The index of a stage or an output, or the pid of a stray."""
