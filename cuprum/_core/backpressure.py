"""Whether to go on reading a stream whose output is waiting to be collected."""

from enum import Enum, auto

READ_AHEAD = 1 << 20
BACKLOG = 16 << 20
ENDING_ROOM = 4 << 20
HOLD = 1_000_000_000


class Flow(Enum):
    READ = auto()
    HOLD = auto()
    """Stop reading until the reader catches up."""
    HOLD_BRIEFLY = auto()
    """Stop reading for ``HOLD``, in case a reader is about to begin."""
    DROP = auto()
    """Drop the oldest output, down to ``BACKLOG``."""


def decide_flow(waiting: int, has_reader: bool, held_before: bool, ending: bool) -> Flow:
    """A run that is ending gets more room, so that last words and the pipe's end are seen."""
    room = ENDING_ROOM if ending else 0
    if has_reader:
        return Flow.HOLD if waiting > READ_AHEAD + room else Flow.READ
    if waiting <= BACKLOG + room:
        return Flow.READ
    return Flow.DROP if held_before else Flow.HOLD_BRIEFLY
