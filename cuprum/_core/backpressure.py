"""How much output is kept, and whether to go on reading a pipe whose output is waiting."""

from enum import Enum, auto

READ_AHEAD = 1 << 20
BACKLOG = 16 << 20
ENDING_ROOM = 4 << 20
HOLD = 1_000_000_000


class Flow(Enum):
    """What to do about one subscriber's unread output."""

    READ = auto()
    HOLD = auto()
    """Stop reading until the subscriber catches up."""
    HOLD_BRIEFLY = auto()
    """Stop reading for ``HOLD``, in case a reader is about to begin."""
    DROP = auto()
    """Drop the oldest output, down to the backlog's size."""


def decide_flow(
    waiting: int, has_reader: bool, held_before: bool, ending: bool, backlog: int = BACKLOG
) -> Flow:
    """A run that is ending gets more room, so that last words and the pipe's end are seen."""
    room = ENDING_ROOM if ending else 0
    if has_reader:
        return Flow.HOLD if waiting > READ_AHEAD + room else Flow.READ
    if waiting <= backlog + room:
        return Flow.READ
    return Flow.DROP if held_before else Flow.HOLD_BRIEFLY


def capturable_bytes(captured: int, max_output: int | None, keeps_ends: bool) -> int | None:
    """How many more bytes of a stream may be captured before the run has to end. None is any."""
    return None if max_output is None or keeps_ends else max(max_output - captured, 0)
