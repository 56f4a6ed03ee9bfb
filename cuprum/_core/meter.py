"""When to look at a run's tree: ``step(meter, run, event) -> (meter, effects)``.

This is a second, small reducer, which stands in front of the run's own. A run has a meter only if
it has a timeout, a budget, an idle limit or resource limits. The meter reads the run's state and
never changes it. It looks at the tree in two ways:

- A *sample* says what the tree is using. A run with resource limits is sampled, one sample at a
  time, until its tree is killed. ``limits.py`` sets the pace.
- A *snapshot* also says what each process is doing, so that the error for a timeout or a limit can
  show what was stuck. It has to be taken before the first signal, which changes all that.

A deadline is known beforehand, so its snapshot is taken a little early and the signal never waits.
Going idle and passing a limit cannot be foreseen. The sample that reveals either is therefore *held
back* from the run's reducer while a snapshot is taken. The system can take any time to answer for a
stuck process, so after ``LONGEST_HOLD`` the sample is passed on regardless, and the run keeps as
much of the snapshot as there is.
"""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from cuprum._core.deadlines import Deadline, earliest, soonest
from cuprum._core.events import Sampled
from cuprum._core.idle import judge
from cuprum._core.limits import LONGEST_HOLD, Pace, Use, excess, pace_from, paced, snapshot_time
from cuprum._core.state import Outcome, RunPhase, State

_PHASES_WITH_LIMITS = (RunPhase.RUNNING, RunPhase.DRAINING, RunPhase.STOPPING)
_OUTCOMES_WITH_A_TREE = (Outcome.TIMED_OUT, Outcome.RESOURCE_LIMIT)


class RunStepped(NamedTuple):
    """The run's reducer has taken a step, whose effects have not been applied yet."""

    now: int


class TimerFired(NamedTuple):
    """The time that ``next_tick`` asked for has come."""

    now: int


class SampleTaken(NamedTuple):
    """The answer to TAKE_SAMPLE."""

    now: int
    use: Use | None
    """What the tree is using now. None if nothing has changed, or if we could not look."""
    most: Use
    """The most that it is known to have used, which is what the limits apply to."""
    cores: int = 1
    announces_changes: bool = False
    """Whether the system can say when to sample again. Only a simulated one can."""


class TreeChanged(NamedTuple):
    """The answer to AWAIT_CHANGE."""

    now: int


class SnapshotTaken(NamedTuple):
    """The answer to the latest TAKE_SNAPSHOT. It is not ``complete`` if the search failed."""

    now: int
    complete: bool


class MeterAction(Enum):
    """What the meter asks the engine to do."""

    TAKE_SAMPLE = auto()
    AWAIT_CHANGE = auto()
    REPORT_USE = auto()
    """Give the run's reducer a ``Measured``, with the ledger's figures as they are by then."""
    TAKE_SNAPSHOT = auto()
    KEEP_SNAPSHOT = auto()
    """Make the latest snapshot the ``tree`` of the run's result."""
    KEEP_PARTIAL_SNAPSHOT = auto()
    """The same, with the latest sample standing in for the processes that it has not got to."""


MeterEvent: TypeAlias = (
    RunStepped | TimerFired | SampleTaken | TreeChanged | SnapshotTaken | Sampled
)
MeterEffect: TypeAlias = MeterAction | Sampled
"""A ``Sampled`` is the idle watch's own sample, which is to be passed on to the run's reducer."""
_Out: TypeAlias = list[MeterEffect]


class SnapshotPhase(Enum):
    """How far the latest snapshot has got. ``KEPT`` is final."""

    NONE = auto()
    PARTIAL = auto()
    COMPLETE = auto()
    KEPT = auto()


class MeterState(NamedTuple):
    """All that the meter knows of a run."""

    phase: RunPhase = RunPhase.NEW
    deadline: Deadline | None = None
    """This and ``phase`` are the run's, as they were when ``snapshot_at`` was worked out."""
    snapshot_at: int | None = None
    snapshot: SnapshotPhase = SnapshotPhase.NONE
    pace: Pace | None = None
    sample_at: int | None = None
    held: tuple[MeterEffect, ...] = ()
    """The effects that will end the run, and that wait for a snapshot until ``release_at``."""
    release_at: int | None = None


def step(
    meter: MeterState, run: State, event: MeterEvent
) -> tuple[MeterState, tuple[MeterEffect, ...]]:
    if run.phase is RunPhase.FINISHED:
        return MeterState(RunPhase.FINISHED), ()
    out: _Out = []
    match event:
        case RunStepped():
            meter = _on_run_stepped(meter, run, event.now, out)
        case TimerFired():
            meter = _on_timer_fired(meter, run, event.now, out)
        case SampleTaken():
            meter = _on_sample_taken(meter, run, event, out)
        case TreeChanged():
            meter = _take_sample(meter, run, out)
        case SnapshotTaken():
            meter = _on_snapshot_taken(meter, event, out)
        case Sampled():
            meter = _on_idle_sample(meter, run, event, out)
    return meter, tuple(out)


def next_tick(meter: MeterState) -> int | None:
    """When the meter next needs a TimerFired."""
    return soonest(meter.release_at, soonest(meter.snapshot_at, meter.sample_at))


def _on_run_stepped(meter: MeterState, run: State, now: int, out: _Out) -> MeterState:
    if meter.pace is None and run.policy.limits is not None:
        pace = pace_from(now)
        meter = meter._replace(pace=pace, sample_at=pace.sample_at)
    if run.cause in _OUTCOMES_WITH_A_TREE and meter.snapshot is not SnapshotPhase.KEPT:
        meter = _keep_snapshot(meter, out)
    deadline = earliest(run.timeout, run.budget) if run.phase is RunPhase.RUNNING else None
    if run.phase is meter.phase and deadline == meter.deadline:
        return meter

    snapshot, snapshot_at, grace = meter.snapshot, None, run.policy.grace
    if deadline is not None:
        snapshot_at = snapshot_time(deadline.length, deadline.expires_at)
        if not meter.held:  # A snapshot for the old deadline would be stale by the new one.
            snapshot = SnapshotPhase.NONE
    elif run.phase is RunPhase.STOPPING and snapshot is SnapshotPhase.KEPT and grace:
        # Whatever ignores the stop signal goes on using CPU time until it is killed. One more
        # snapshot, just before that, puts this time in the ledger.
        snapshot_at = snapshot_time(grace, now + grace)
    return meter._replace(
        phase=run.phase, deadline=deadline, snapshot=snapshot, snapshot_at=snapshot_at
    )


def _on_timer_fired(meter: MeterState, run: State, now: int, out: _Out) -> MeterState:
    if meter.sample_at is not None and now >= meter.sample_at:
        meter = _take_sample(meter, run, out)
    if meter.snapshot_at is not None and now >= meter.snapshot_at:
        meter = _take_snapshot(meter._replace(snapshot_at=None), out)
    if meter.release_at is not None and now >= meter.release_at:
        meter = _release(meter, out)
    return meter


# Samples


def _take_sample(meter: MeterState, run: State, out: _Out) -> MeterState:
    if run.phase in _PHASES_WITH_LIMITS:
        out.append(MeterAction.TAKE_SAMPLE)
    return meter._replace(sample_at=None)


def _on_sample_taken(meter: MeterState, run: State, event: SampleTaken, out: _Out) -> MeterState:
    limits = run.policy.limits
    assert limits is not None and meter.pace is not None
    if event.use is not None:
        if excess(limits, event.most):
            return _hold(meter, MeterAction.REPORT_USE, event.now, out)
        out.append(MeterAction.REPORT_USE)
    pace = paced(meter.pace, limits, event.now, event.use or meter.pace.use, event.cores)
    if event.announces_changes:
        out.append(MeterAction.AWAIT_CHANGE)
        return meter._replace(pace=pace)
    return meter._replace(pace=pace, sample_at=pace.sample_at)


def _on_idle_sample(meter: MeterState, run: State, event: Sampled, out: _Out) -> MeterState:
    if run.phase is RunPhase.RUNNING and run.idle and judge(run.idle, *event) is None:
        return _hold(meter, event, event.now, out)
    out.append(event)
    return meter


# Snapshots


def _hold(meter: MeterState, effect: MeterEffect, now: int, out: _Out) -> MeterState:
    """A second effect shares the first one's snapshot, and does not prolong its wait."""
    if not meter.held:
        meter = _take_snapshot(meter._replace(release_at=now + LONGEST_HOLD), out)
    return meter._replace(held=(*meter.held, effect))


def _release(meter: MeterState, out: _Out) -> MeterState:
    out.extend(meter.held)
    return meter._replace(held=(), release_at=None)


def _take_snapshot(meter: MeterState, out: _Out) -> MeterState:
    out.append(MeterAction.TAKE_SNAPSHOT)
    if meter.snapshot is SnapshotPhase.KEPT:
        return meter
    return meter._replace(snapshot=SnapshotPhase.PARTIAL)


def _on_snapshot_taken(meter: MeterState, event: SnapshotTaken, out: _Out) -> MeterState:
    if event.complete and meter.snapshot is SnapshotPhase.PARTIAL:
        meter = meter._replace(snapshot=SnapshotPhase.COMPLETE)
    return _release(meter, out)


def _keep_snapshot(meter: MeterState, out: _Out) -> MeterState:
    if meter.snapshot is SnapshotPhase.COMPLETE:
        out.append(MeterAction.KEEP_SNAPSHOT)
    elif meter.snapshot is SnapshotPhase.PARTIAL:
        out.append(MeterAction.KEEP_PARTIAL_SNAPSHOT)
    return meter._replace(snapshot=SnapshotPhase.KEPT)
