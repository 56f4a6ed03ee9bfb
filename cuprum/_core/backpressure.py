"""Decides whether to go on reading a child's output when earlier output is still unread.

A *subscriber* is anything that is to receive the output of a pipe, such as a sink or an iterator
over lines. If we stop reading the pipe for a subscriber's sake, the pipe fills and the child
blocks.

A subscriber that somebody is reading must never lose output. When it falls ``READ_AHEAD`` bytes
behind, we stop reading the pipe until it catches up. A subscriber that nobody is reading must not
block the child for good. When it has ``BACKLOG`` unread bytes, we pause the child once, for one
second, and after that we discard the oldest output.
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
    """Stop reading for ``HOLD`` nanoseconds, in case somebody is just about to start reading."""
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
    """Decide what to do about a subscriber that has ``waiting`` bytes yet to read.

    ``has_reader`` says whether anybody is reading the subscriber, and ``held_before`` whether this
    pipe has already had its one brief pause. A run that is ``ending`` may buffer more, so that a
    slow reader does not keep us from reading the child's final output and the end of the pipe.
    """
    extra = EXTRA_WHEN_ENDING if ending else 0
    if has_reader:
        return Flow.HOLD if waiting > read_ahead + extra else Flow.READ
    if waiting <= backlog + extra:
        return Flow.READ
    return Flow.DROP if held_before else Flow.HOLD_BRIEFLY


def capturable_bytes(captured: int, max_output: int | None, keeps_ends: bool) -> int | None:
    """Return how many more bytes of a stream may be captured before ``max_output`` ends the run.

    None means that there is no limit. That is also so with the ``keep`` option (``keeps_ends``),
    which drops some of the output rather than end the run.
    """
    return None if max_output is None or keeps_ends else max(max_output - captured, 0)
