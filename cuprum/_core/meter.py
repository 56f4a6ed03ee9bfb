"""Decides when to measure a run's tree: ``step(meter, run, event) -> (meter, effects)``.

The *meter* is a second, small reducer, whose effects ``_engine/meter.py`` carries out. A run has
one only if it has a timeout, a budget, an idle timeout or resource limits. The meter reads the
run's state and never changes it. It measures the tree in two ways:

- A *sample* says what the tree is using. A run with resource limits is sampled, one sample at a
  time, until its tree is killed. ``limits.py`` decides how often.
- A *snapshot* also says what each process is doing, so that the error for a timeout or a limit can
  show what was stuck. It has to be taken before the first signal, which disturbs the processes.

The figures from both go into the run's *ledger* (see ``usage.py``).

A deadline is known beforehand, so its snapshot is taken a little early and the signal never waits.
We cannot foresee that a run will go idle or exceed a limit. So the sample that reveals either is
*held* back from the run's reducer while a snapshot is taken. The system can take any length of time
to answer questions about a stuck process. After ``LONGEST_SNAPSHOT_WAIT``, the sample is therefore
passed on regardless, and the run keeps as much of the snapshot as there is.
"""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from cuprum._core.deadlines import Deadline, earliest, soonest
from cuprum._core.events import Sampled
from cuprum._core.idle import judge
from cuprum._core.limits import (
    LONGEST_SNAPSHOT_WAIT,
    Pace,
    Use,
    excess,
    pace_from,
    paced,
    snapshot_time,
)
from cuprum._core.state import Outcome, RunPhase, State

_PHASES_WITH_LIMITS = (RunPhase.RUNNING, RunPhase.DRAINING, RunPhase.STOPPING)
_OUTCOMES_WITH_A_TREE = (Outcome.TIMED_OUT, Outcome.RESOURCE_LIMIT)
"""The outcomes whose result includes a snapshot of the tree."""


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
    """What the tree is using now. None if nothing has changed, or if the sample failed."""
    most: Use
    """The most that the tree is known to have used, which is what the limits apply to."""
    cores: int = 1
    """How many cores the tree could keep busy, which bounds how fast its CPU time can grow."""
    announces_changes: bool = False
    """Whether the system can say when to sample again. Only a simulated one can."""


class TreeChanged(NamedTuple):
    """The answer to AWAIT_CHANGE: a process has done something, so another sample is worthwhile."""

    now: int


class SnapshotTaken(NamedTuple):
    """The answer to the latest TAKE_SNAPSHOT. It is not ``complete`` if the search failed."""

    now: int
    complete: bool


class MeterAction(Enum):
    """What the meter asks the engine to do."""

    TAKE_SAMPLE = auto()
    AWAIT_CHANGE = auto()
    """Send ``TreeChanged`` when a process next acts. A simulated system has this in place of a
    timer."""
    REPORT_USE = auto()
    """Give the run's reducer a ``Measured``, with the ledger's figures as they are by then."""
    TAKE_SNAPSHOT = auto()
    KEEP_SNAPSHOT = auto()
    """Make the latest snapshot the ``tree`` of the run's result."""
    KEEP_PARTIAL_SNAPSHOT = auto()
    """Like ``KEEP_SNAPSHOT``, for a snapshot that is unfinished. The latest sample stands in for
    the processes that the snapshot has not reached."""


MeterEvent: TypeAlias = (
    RunStepped | TimerFired | SampleTaken | TreeChanged | SnapshotTaken | Sampled
)
MeterEffect: TypeAlias = MeterAction | Sampled
"""A ``Sampled`` is a sample for the idle timeout. It passes through the meter, which may hold it
back, and as an effect it is to be given to the run's reducer."""
_Out: TypeAlias = list[MeterEffect]


class SnapshotPhase(Enum):
    """How far the latest snapshot has got. ``KEPT`` is final."""

    NONE = auto()
    PARTIAL = auto()
    """The snapshot has been asked for, and is still under way or has failed."""
    COMPLETE = auto()
    KEPT = auto()
    """The result's snapshot has been chosen. Any later one only adds to the ledger."""


class MeterState(NamedTuple):
    """All that the meter knows of a run."""

    phase: RunPhase = RunPhase.NEW
    deadline: Deadline | None = None
    """The run's deadline when ``snapshot_at`` was worked out, as ``phase`` is its phase at that
    time. If either changes, ``snapshot_at`` has to be worked out again."""
    snapshot_at: int | None = None
    snapshot: SnapshotPhase = SnapshotPhase.NONE
    pace: Pace | None = None
    sample_at: int | None = None
    held: tuple[MeterEffect, ...] = ()
    """The effects that will end the run. They wait for a snapshot, but no later than
    ``release_at``."""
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
    """Follow a change in the run's state: start sampling, keep a snapshot, or plan the next one."""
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
    """Report a sample to the run's reducer, and plan the next unless this one will end the run."""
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
    """Pass on a sample for the idle timeout, but take a snapshot first if it will end the run."""
    if run.phase is RunPhase.RUNNING and run.idle and judge(run.idle, *event) is None:
        return _hold(meter, event, event.now, out)
    out.append(event)
    return meter


# Snapshots


def _hold(meter: MeterState, effect: MeterEffect, now: int, out: _Out) -> MeterState:
    """Hold back an effect that will end the run, and take a snapshot meanwhile.

    A second such effect shares the first one's snapshot, and does not make the wait any longer.
    """
    if not meter.held:
        meter = _take_snapshot(meter._replace(release_at=now + LONGEST_SNAPSHOT_WAIT), out)
    return meter._replace(held=(*meter.held, effect))


def _release(meter: MeterState, out: _Out) -> MeterState:
    """Pass on the effects that were held back."""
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
