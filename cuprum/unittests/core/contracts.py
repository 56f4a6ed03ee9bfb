"""PEP 316 contracts on the real core, for CrossHair to confirm over all paths."""

from cuprum._core import events
from cuprum._core.deadlines import Clock, Deadline, TimeoutPayload, resolve_timeout_payload
from cuprum._core.events import Action, Effect
from cuprum._core.reducer import step, termination_targets
from cuprum._core.state import CleanupScope, Outcome, Policy, RunPhase, Stage, StagePhase, initial


def captured_payload_is_used_as_it_is(
    clock: Clock, length: int, at: int, other: int, configured: bool
) -> TimeoutPayload:
    """
    post: _.limit.clock is clock and _.limit.length == length and _.exited_at == at
    """
    captured = TimeoutPayload(Deadline(clock, length, at), at)
    limit = Deadline(Clock.BUDGET, other, other) if configured else None
    return resolve_timeout_payload(captured, limit, other)


def payload_is_built_from_the_limit_or_raises(
    clock: Clock, length: int, at: int, configured: bool
) -> bool:
    """
    post: _
    """
    limit = Deadline(clock, length, 0)
    try:
        payload = resolve_timeout_payload(None, limit if configured else None, at)
    except RuntimeError:
        return not configured
    return configured and payload == (limit, at)


def targets_are_the_other_running_stages(running: list[bool], failed: int) -> bool:
    """
    pre: len(running) <= 5 and -1 <= failed < len(running)
    post: _
    """
    return _targets_are_right(running, failed, 0)


def so_they_are_with_each_phase_in_each_place(running: list[bool], failed: int, shift: int) -> bool:
    """CrossHair spends a path on each value of an enum, and 7 ** 5 are too many. So the phases that
    are not RUNNING come in rotation, which still puts each of them in each place.

    pre: len(running) <= 5 and -1 <= failed < len(running) and 0 <= shift < 6
    post: _
    """
    return _targets_are_right(running, failed, shift)


def _targets_are_right(running: list[bool], failed: int, shift: int) -> bool:
    others = [phase for phase in StagePhase if phase is not StagePhase.RUNNING] * 2
    flags = [True if flag else False for flag in running]  # noqa: SIM210
    phases = [StagePhase.RUNNING if flag else others[shift + n] for n, flag in enumerate(flags)]
    targets = termination_targets(phases, None if failed == -1 else failed)
    return sorted(targets) == [n for n, flag in enumerate(flags) if flag and n != failed]


def one_stage_moves_forward_and_is_signalled_once(
    phase: RunPhase, stage: StagePhase, kind: int, now: int, deadline: int, ends: int, code: int
) -> bool:
    """
    pre: 0 <= kind <= 5
    post: _
    """
    before = _one_stage(phase, stage, deadline, ends)
    after, effects = step(before, _event(kind, now, code))
    moved_to = after.stages[0].phase
    terminations = effects.count(Effect(Action.TERMINATE, 0))
    kills = effects.count(Effect(Action.KILL, 0))
    return (
        moved_to.value >= stage.value
        and after.phase.value >= phase.value
        and terminations == (stage is StagePhase.RUNNING and moved_to is StagePhase.TERMINATING)
        and kills == (stage is StagePhase.TERMINATING and moved_to is StagePhase.KILLING)
    )


def deliberately_false(now: int, deadline: int) -> bool:
    """It claims that a tick exactly at the deadline terminates nothing.

    pre: now <= deadline
    post: _
    """
    before = _one_stage(RunPhase.RUNNING, StagePhase.RUNNING, deadline, 0)
    return step(before, events.Tick(now))[1] == ()


def _one_stage(phase: RunPhase, stage: StagePhase, deadline: int, ends: int):
    policy = Policy(((0,),), 1, False, True, 2, 1, 15, CleanupScope.GROUPS)
    state = initial(policy, Deadline(Clock.TIMEOUT, 1, deadline))
    return state._replace(phase=phase, stages=(Stage(stage, 100),), phase_ends=ends, cancelled=True)


def _event(kind: int, now: int, code: int):
    if kind == 0:
        return events.Tick(now)
    if kind == 1:
        return events.Exited(now, 0, code, False)
    if kind == 2:
        return events.Cancelled(now)
    if kind == 3:
        return events.Stopped(now)
    if kind == 4:
        return events.Aborted(now, Outcome.OUTPUT_LIMIT)
    return events.OutputEnded(now, 0, True)
