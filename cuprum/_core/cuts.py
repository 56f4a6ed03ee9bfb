"""The rule that makes success honest: whatever we cut short, unasked, is an error.

To *cut* is to stop a process, close a pipe or drop bytes before their end. ``unasked_cut`` lists
all that was cut, takes away what the caller has asked for, and returns what remains. Nothing else
excuses a cut, so a new kind of cut is an error until it is given an excuse here.

What the caller has asked for depends on who takes the output. ``stop()`` says that the caller wants
no more lines, but it does not make half an archive fit to be uploaded.
"""

from collections.abc import Collection
from enum import Enum, auto
from itertools import compress

from cuprum._core.state import Outcome, PipePhase, State, StopReason


class Cut(Enum):
    """The things that we can cut short. If there are several, an error names the first."""

    PROCESS = auto()
    """We stopped a stage that was still at work. The state's ``stop_reason`` says why."""
    JOB = auto()
    """We stopped a background job that still held the output."""
    PIPE = auto()
    """We closed an output pipe that some process still held."""


class Taker(Enum):
    """Who is about to be handed the run's work."""

    CALLER = auto()
    """Whoever gets the outcome: a call, ``wait``, the end of a block, a batch or a durable run."""
    ITERATOR = auto()
    """A reader of the output, which is about to be told that there is no more."""
    LATE_ITERATOR = auto()
    """Like ``ITERATOR``, but nobody was reading the output when the run's block ended."""
    FILE = auto()
    """An atomic file, or code that reads the output as a file. Both would assume that output which
    has ended is complete."""


_STOPS_ASKED_OF = {
    Taker.CALLER: (StopReason.STOP_CALLED, StopReason.EXCEPTION, StopReason.END_OF_BLOCK),
    Taker.ITERATOR: (StopReason.STOP_CALLED, StopReason.EXCEPTION, StopReason.END_OF_BLOCK),
    Taker.LATE_ITERATOR: (StopReason.STOP_CALLED,),
    Taker.FILE: (),
}
"""For each taker, the reasons for a stop that count as the caller having asked for the cut."""


def unasked_cut(state: State, taker: Taker, outputs: Collection[int] = ()) -> Cut | None:
    """The cut for which ``taker`` has to get an error, or None if it may take what there is.

    ``outputs`` are the pipes that it takes. The caller takes none, since a result describes its own
    output: a daemon that keeps a pipe open is not stopped, and only makes the result ``truncated``.
    """
    was_made = (
        state.cause in (Outcome.STOPPED, Outcome.CANCELLED),
        cut_off_a_job(state),
        bool(outputs) and not cut_outputs(state).isdisjoint(outputs),
    )
    if not any(was_made):
        return None
    asked: set[Cut] = set()
    if state.stop_reason in _STOPS_ASKED_OF[taker]:
        asked |= {Cut.PROCESS, Cut.JOB, Cut.PIPE}
    if taker is Taker.CALLER and state.cause is Outcome.CANCELLED:
        asked.add(Cut.PROCESS)  # The cancellation is on its way to the caller as an exception.
    if state.policy.chose_leftovers and taker is not Taker.FILE:
        asked |= {Cut.JOB, Cut.PIPE}
    return next((cut for cut in compress(Cut, was_made) if cut not in asked), None)


def drops_unasked(first_unread: int, first_kept: int, chose_keep: bool) -> bool:
    """Whether we have dropped output that nobody had read, although the caller gave no ``keep``.

    This is the same rule as ``unasked_cut``, for bytes. The two numbers are positions in the
    stream.
    """
    return first_unread < first_kept and not chose_keep


def cut_of_run(state: State) -> Cut | None:
    """Return the cut that is the run's own error, if any. It may be in an atomic file's output."""
    cut, atomic_outputs = unasked_cut(state, Taker.CALLER), state.policy.atomic_outputs
    # A caller that calls ``stop()``, fails or is cancelled means the file to be thrown away.
    discards = (StopReason.STOP_CALLED, StopReason.EXCEPTION)
    stopped_to_discard = state.cause is Outcome.STOPPED and state.stop_reason in discards
    is_discarded = state.cause is Outcome.CANCELLED or stopped_to_discard
    if cut is None and atomic_outputs and not is_discarded:
        cut = unasked_cut(state, Taker.FILE, atomic_outputs)
    return cut


def cut_off_a_job(state: State) -> bool:
    """Whether we cut off a background job that held the output, here or on a remote machine."""
    return state.cut_off_a_job or any(s.remote.stopped_a_job for s in state.stages if s.remote)


def cut_outputs(state: State) -> set[int]:
    """The outputs that we stopped reading before their end, here or on a remote machine."""
    local = {index for index, phase in enumerate(state.outputs) if phase is PipePhase.CUT}
    return local.union(*[stage.remote.cut for stage in state.stages if stage.remote])
