"""What the caller's side asks of a run when something happens there.

The caller's side keeps a run's requests in one list. The reducer is given each as it comes, and the
verdict reads the whole list, since a request can also come after the processes have ended.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import TypeAlias

from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.events import Aborted, Cancelled, Stopped, WaiterLeft, WindDown
from cuprum._core.state import Outcome, StopReason

Request: TypeAlias = Cancelled | Stopped | WindDown | Aborted | WaiterLeft

SIGINT = 2


class Interruption(Enum):
    """Why the caller has stopped waiting, or has left its block."""

    ORDINARY = auto()
    """An ordinary exception, or an exit."""
    CANCELLATION = auto()
    CTRL_C = auto()
    TYPED_CTRL_C = auto()
    """At a terminal that the child shares, which has sent the child a SIGINT of its own."""


class InputProgress(Enum):
    """How much of its input a live process has been given when its block ends."""

    NONE = auto()
    """It has no input, or one that we know nothing about, such as an inherited pipe."""
    OPEN = auto()
    """The caller writes it, and has not closed it."""
    CLOSED = auto()
    """The caller has written it and closed it."""
    GIVEN = auto()
    """It was all given at the start, as ``input`` or as a file."""


def for_interruption(now: int, why: Interruption) -> Cancelled:
    return Cancelled(now, {Interruption.CTRL_C: SIGINT, Interruption.TYPED_CTRL_C: 0}.get(why))


def for_exception_in_block(now: int, why: Interruption) -> Request:
    if why is Interruption.ORDINARY:
        return Stopped(now, StopReason.EXCEPTION)
    return for_interruption(now, why)


def for_end_of_block(now: int, input: InputProgress, is_read_as_file: bool) -> Request | None:
    """What to ask of a live process whose block has ended normally. None is to wait for it.

    A process that has all its input has a task, and stopping it would lose the rest of that. A
    library that reads a file often stops just short of the end, as ``tarfile`` does, and only the
    exit code can then tell whether what it read was sound. Any other process is taken for a server.
    """
    if input is InputProgress.CLOSED:
        return None
    if input is InputProgress.GIVEN:
        return WindDown(now, StopReason.OUT_OF_GRACE)
    if input is InputProgress.NONE and is_read_as_file:
        return WindDown(now, StopReason.END_OF_BLOCK)
    return Stopped(now, StopReason.END_OF_BLOCK)


def for_unread_file(now: int, unread: int) -> Stopped | None:
    """After its block has ended, a process has written so many bytes more than were read as a file.

    A few are padding or a trailer. If there are many, the caller has plainly had enough.
    """
    return Stopped(now, StopReason.END_OF_BLOCK) if unread > READ_AHEAD else None


def for_host_signal(
    now: int, number: int, has_own_stop_signal: bool, was_delivered: bool
) -> Cancelled:
    """The host got a signal, which is passed on unless the run has a stop signal of its own.

    A run in the host's process group may have had the signal already, and must not get it twice.
    """
    if has_own_stop_signal:
        return Cancelled(now)
    return Cancelled(now, 0 if was_delivered else number)


def cancellations_for_host_signal(is_first: bool, is_in_main_block: bool) -> int:
    """How often to cancel a run at once. Twice kills it, and that is what a second signal asks for.

    The first signal raises an exception in the main thread. Its blocks are left to stop their own
    runs as that unwinds them, so that a web server is gone before its database is told to stop.
    """
    if not is_first:
        return 2
    return 0 if is_in_main_block else 1


def for_error(now: int) -> Aborted:
    """A sink, a callback, an input iterable, a commit or a system call of ours has failed."""
    return Aborted(now, Outcome.FAILED)


def for_too_much_output(now: int) -> Aborted:
    return Aborted(now, Outcome.OUTPUT_LIMIT)


def is_impatient(requests: Sequence[Request]) -> bool:
    """After a second interruption the caller waits for the tree, and for none of its own code."""
    return sum(isinstance(request, Cancelled) for request in requests) > 1


def for_undelivered_output(
    now: int, requests: Sequence[Request], stalled_at_the_end: bool
) -> Aborted | None:
    """A request if output that waits for a sink is to be given up, else None.

    A cancelled caller still gets its output, unless the sink is full when all else is over. A
    second cancellation gives it up at once, since the sink may be what the caller wants to escape.
    """
    cancellations = sum(isinstance(request, Cancelled) for request in requests)
    tolerated = 0 if stalled_at_the_end else 1
    return Aborted(now, Outcome.CANCELLED) if cancellations > tolerated else None
