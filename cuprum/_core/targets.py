"""Which stages to terminate."""

from collections.abc import Sequence

from cuprum._core.state import StagePhase


def termination_targets(phases: Sequence[StagePhase], failed_stage: int | None) -> frozenset[int]:
    """The running stages: never the failed one, a finished one, or one already told to stop."""
    return frozenset(
        index
        for index, phase in enumerate(phases)
        if phase is StagePhase.RUNNING and index != failed_stage
    )
