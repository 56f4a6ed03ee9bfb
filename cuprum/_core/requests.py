"""Chooses what to ask of a run when something happens in the caller's code.

A *request* is an event that the caller sends to end a run, or to say that it has stopped waiting.
Each ``for_...`` function here returns the request for one situation. A *block* is the body of the
``with`` statement that started a process.

The caller's side keeps all of a run's requests in one list. The reducer is given each one as it is
made. ``verdict.py`` reads the whole list as well, since a request can also be made after the
processes have ended, when it is too late for the reducer.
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
    """An ordinary exception was raised, or the program is exiting."""
    CANCELLATION = auto()
    CTRL_C = auto()
    TYPED_CTRL_C = auto()
    """Ctrl-C was typed at a terminal that the child shares, so the child has had its own SIGINT."""


class InputProgress(Enum):
    """How much of its input a live process has been given when its block ends."""

    NONE = auto()
    """It has no input, or one that we know nothing about, such as an inherited pipe."""
    OPEN = auto()
    """The caller writes the input, and has not closed it."""
    CLOSED = auto()
    """The caller has written the input and closed it."""
    GIVEN = auto()
    """All of the input was given at the start, as ``input`` or as a file."""


def for_interruption(now: int, why: Interruption) -> Cancelled:
    """Cancel a run whose caller was interrupted.

    Ctrl-C is passed on as SIGINT, unless the terminal has sent that already. Any other interruption
    sends the run's usual stop signal.
    """
    return Cancelled(now, {Interruption.CTRL_C: SIGINT, Interruption.TYPED_CTRL_C: 0}.get(why))


def for_exception_in_block(now: int, why: Interruption) -> Request:
    """End a live process whose block was left by an exception."""
    if why is Interruption.ORDINARY:
        return Stopped(now, StopReason.EXCEPTION)
    return for_interruption(now, why)


def for_end_of_block(now: int, input: InputProgress, is_read_as_file: bool) -> Request | None:
    """Decide what to do with a live process whose block has ended normally.

    None means that we simply wait for the process.

    - A process that has all of its input has a task to finish, and stopping it would lose work. We
      wait for it if the caller closed the input, and give it ``grace`` if the input was given at
      the start.
    - A process whose output is read as a file gets ``grace`` too, if it has no input. A library
      such as ``tarfile`` often stops reading just short of the end, and only the exit code can then
      tell whether what it read was sound.
    - Any other process is taken to be a server, and is stopped at once.
    """
    if input is InputProgress.CLOSED:
        return None
    if input is InputProgress.GIVEN:
        return WindDown(now, StopReason.OUT_OF_GRACE)
    if input is InputProgress.NONE and is_read_as_file:
        return WindDown(now, StopReason.END_OF_BLOCK)
    return Stopped(now, StopReason.END_OF_BLOCK)


def for_unread_file(now: int, unread: int) -> Stopped | None:
    """Decide whether to stop a process whose output was read as a file, once its block has ended.

    ``unread`` is how many bytes the process has written beyond those that were read. A few are
    probably padding or a trailer, so we go on waiting. If there are many, the caller plainly did
    not want the rest.
    """
    return Stopped(now, StopReason.END_OF_BLOCK) if unread > READ_AHEAD else None


def for_program_signal(
    now: int, number: int, has_own_stop_signal: bool, was_delivered: bool
) -> Cancelled:
    """Cancel a run because the user's program has received a signal.

    The same signal is passed on, unless the run has a stop signal of its own. ``was_delivered``
    says that the run has had the signal already, because it shares the program's process group. It
    must not get the signal twice.
    """
    if has_own_stop_signal:
        return Cancelled(now)
    return Cancelled(now, 0 if was_delivered else number)


def cancellations_for_program_signal(is_first: bool, is_in_main_block: bool) -> int:
    """Return how many cancellations to send a run when the user's program receives a signal.

    One cancellation terminates the run. Two kill it, which is what a second signal asks for.

    The first signal also raises an exception in the main thread. A run whose block is on that
    thread gets no cancellation here, because the exception stops it on the way out of the block.
    Nested blocks thus stop in order, so that a web server is gone before its database is told to
    stop.
    """
    if not is_first:
        return 2
    return 0 if is_in_main_block else 1


def for_error(now: int) -> Aborted:
    """End a run because a sink, a callback, an input iterable, a commit or a system call failed."""
    return Aborted(now, Outcome.FAILED)


def for_interrupted_delivery(now: int) -> Aborted:
    """Deny success to a run whose caller was interrupted while it passed output to a destination.

    That piece of the output may be lost, even if all the stages have already succeeded.
    """
    return Aborted(now, Outcome.CANCELLED)


def for_too_much_output(now: int) -> Aborted:
    return Aborted(now, Outcome.OUTPUT_LIMIT)


def is_impatient(requests: Sequence[Request]) -> bool:
    """Whether the caller has been interrupted more than once.

    It then waits only for the processes to go, and no longer for its own sinks and callbacks.
    """
    return sum(isinstance(request, Cancelled) for request in requests) > 1


def for_undelivered_output(
    now: int, requests: Sequence[Request], stalled_at_the_end: bool
) -> Aborted | None:
    """Decide whether to give up on output that is waiting for a sink. None means keep trying.

    A caller that was cancelled once still gets its output, unless ``stalled_at_the_end`` says that
    the sink is full and everything else is over. After a second cancellation we give up at once,
    since a stuck sink may be the very thing that the user is trying to escape.
    """
    cancellations = sum(isinstance(request, Cancelled) for request in requests)
    tolerated = 0 if stalled_at_the_end else 1
    return Aborted(now, Outcome.CANCELLED) if cancellations > tolerated else None
