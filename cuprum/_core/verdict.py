"""What is recorded of a finished run."""

from typing import TYPE_CHECKING, NamedTuple

from cuprum._core.quick import members_of
from cuprum._core.state import Outcome, PipePhase, StagePhase, State

if not TYPE_CHECKING:
    PipePhase, StagePhase = members_of(PipePhase), members_of(StagePhase)

_SUCCEEDED = Outcome.SUCCEEDED
_BY_ITSELF = (_SUCCEEDED, Outcome.FAILED)


class Verdict(NamedTuple):
    outcome: Outcome
    returncode: int | None
    late: bool
    cut: bool
    """Whether a pipe was closed before its end."""
    survivors: tuple[int, ...]


def verdict(state: State, aborted: Outcome | None, abandoned: bool) -> Verdict:
    """Judge a finished run, given what became of it on the caller's side.

    That side can lag behind the processes. ``aborted`` is the cause that it found there, such as a
    sink that could not be written, and ``abandoned`` says that the caller stopped waiting.
    """
    outcome = state.cause or aborted or _SUCCEEDED
    blamed = -1 if state.failed_stage is None else state.failed_stage
    by_itself = outcome in _BY_ITSELF
    unreaped = []
    for stage in state.stages:
        by_itself = by_itself and not stage.terminated
        if stage.phase is StagePhase.ABANDONED and stage.pid is not None:
            unreaped.append(stage.pid)
    return Verdict(
        outcome,
        state.stages[blamed].returncode,
        state.overran or (by_itself and (state.waiter_left or abandoned)),
        PipePhase.CUT in state.outputs,
        (*unreaped, *state.tree.strays),
    )
