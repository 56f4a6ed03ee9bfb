"""What is recorded of a finished run, and what follows from it."""

from collections.abc import Sequence
from typing import NamedTuple

from cuprum._core.events import Aborted, Cancelled, WindDown
from cuprum._core.requests import Request
from cuprum._core.state import Outcome, PipePhase, StagePhase, State, TreePhase, Writes


class Verdict(NamedTuple):
    """The judged facts of a run, from which its result is built."""

    outcome: Outcome
    returncode: int | None = None
    late: bool = False
    truncated: bool = False
    survivors: tuple[int, ...] = ()
    search_failed: bool = False
    leftovers: tuple[int, ...] = ()


def verdict(
    state: State,
    requests: Sequence[Request] = (),
    dropped: int = 0,
    committed: bool = False,
    left_a_writer: bool = False,
) -> Verdict:
    """Judge a finished run, of whose output ``dropped`` bytes were read and not kept.

    The caller's side can lag behind the processes: a sink may fail after they have all exited. So
    ``requests`` counts here even where it came too late for the reducer. But a run whose atomic
    files are ``committed`` has succeeded, whatever came during the commit.
    ``left_a_writer`` says that a daemon, or a job that was kept, still has an atomic file open.
    """
    aborted = (request.cause for request in requests if isinstance(request, Aborted))
    outcome = Outcome.SUCCEEDED if committed else state.cause or next(aborted, Outcome.SUCCEEDED)
    if outcome is Outcome.SUCCEEDED and (left_a_writer or is_half_written(state)):
        outcome = Outcome.FAILED
    untouched = not any(stage.terminated for stage in state.stages[: state.policy.last + 1])
    by_itself = untouched and outcome in (Outcome.SUCCEEDED, Outcome.FAILED)
    writer_stopped = untouched and state.tree.interrupted is not Writes.NOTHING
    abandoned = state.waiter_left or any(isinstance(each, Cancelled) for each in requests)
    unreaped = [s.pid for s in state.stages if s.phase is StagePhase.ABANDONED and s.pid]
    blamed = state.policy.last if state.failed_stage is None else state.failed_stage
    unanswered = state.tree.phase is TreePhase.ABANDONED and not state.tree.searched
    return Verdict(
        outcome,
        state.stages[blamed].returncode,
        late=state.overran or (by_itself and abandoned),
        truncated=PipePhase.CUT in state.outputs or dropped > 0 or writer_stopped,
        survivors=(*unreaped, *state.tree.strays),
        search_failed=unanswered or state.tree.unidentified,
        leftovers=tuple(sorted({*state.tree.terminated, *state.tree.killed})) if untouched else (),
    )


def is_half_written(state: State) -> bool:
    """Whether we cut off a background job that might have had more for an atomic file."""
    cut = any(state.outputs[index] is PipePhase.CUT for index in state.policy.atomic_outputs)
    return cut or state.tree.interrupted is Writes.ATOMIC_FILE


def commits_files(judged: Verdict) -> bool:
    return judged.outcome is Outcome.SUCCEEDED


def raises(outcome: Outcome, failed_stage: int | None, check: bool) -> bool:
    """``check=False`` excuses a stage's exit code, and nothing else."""
    if outcome is Outcome.FAILED:
        return check or failed_stage is None
    limits = (Outcome.TIMED_OUT, Outcome.OUTPUT_LIMIT, Outcome.RESOURCE_LIMIT)
    return outcome in (*limits, Outcome.SPAWN_FAILED)


def loses_output(
    outcome: Outcome, requests: Sequence[Request], has_atomic_file: bool, writes_data: bool
) -> bool:
    """Whether stopping a run at the end of its block has cost data that the caller counts on.

    A server that is stopped beside its log file has lost nothing. A filter that had all its input
    and was stopped all the same has left half a file.
    """
    wound_down = any(isinstance(request, WindDown) for request in requests)
    return outcome is Outcome.STOPPED and (has_atomic_file or (wound_down and writes_data))
