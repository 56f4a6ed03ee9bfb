"""How much output is kept, and whether to go on reading a pipe whose output is waiting.

A subscriber that is being read is never allowed to lose output: when it falls ``READ_AHEAD`` bytes
behind, we stop reading the pipe, and the child blocks. A subscriber that nobody is reading must not
block the child for good, so it keeps the latest ``BACKLOG`` bytes and loses the older ones.
"""

from enum import Enum, auto

READ_AHEAD = 1 << 20
BACKLOG = 16 << 20
EXTRA_WHEN_ENDING = 4 << 20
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
    waiting: int,
    has_reader: bool,
    held_before: bool,
    ending: bool,
    backlog: int = BACKLOG,
    read_ahead: int = READ_AHEAD,
) -> Flow:
    """``waiting`` is the number of bytes that the subscriber has yet to read.

    A run that is ending may buffer more, so that a slow reader does not keep us from reading the
    child's final output and the end of the pipe.
    """
    extra = EXTRA_WHEN_ENDING if ending else 0
    if has_reader:
        return Flow.HOLD if waiting > read_ahead + extra else Flow.READ
    if waiting <= backlog + extra:
        return Flow.READ
    return Flow.DROP if held_before else Flow.HOLD_BRIEFLY


def capturable_bytes(captured: int, max_output: int | None, keeps_ends: bool) -> int | None:
    """How many more bytes of a stream may be captured before the run has to end, if limited."""
    return None if max_output is None or keeps_ends else max(max_output - captured, 0)
