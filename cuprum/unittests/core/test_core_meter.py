"""When a run's tree is measured, each rule by its plainest example. Times are in milliseconds."""

import pytest

from cuprum._core import events, meter
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.idle import Work, watch_from
from cuprum._core.limits import ResourceLimits, Use
from cuprum._core.meter import (
    MeterState,
    RunStepped,
    SampleTaken,
    SnapshotTaken,
    TimerFired,
    TreeChanged,
)
from cuprum._core.state import RunPhase
from cuprum.unittests.core.test_core_examples import MS, Run

GB = 1_000_000_000
LIMITS = ResourceLimits(memory=4 * GB, cpu_time=1000 * MS)
LITTLE, TOO_MUCH = Use(memory=1), Use(memory=5 * GB)


class Meter:
    """The meter of a ``Run``, whose deadline is at 10,000 and whose grace is 2,000."""

    def __init__(self, **options):
        self.run, self.state = Run(**options), MeterState()
        self(RunStepped, 0)

    def __call__(self, kind, at, *details):
        event = kind(round(at * MS), *details)
        self.state, effects = meter.step(self.state, self.run.state, event)
        return " ".join("SAMPLED" if isinstance(e, events.Sampled) else e.name for e in effects)

    def tick(self):
        return self(TimerFired, self.next)

    def time_out(self):
        at, _ = self.run.tick()
        return self(RunStepped, at)

    @property
    def next(self):
        when = meter.next_tick(self.state)
        return None if when is None else when / MS


def sampling():
    """A meter that has asked for the first sample of a run with limits and no deadline."""
    measure = Meter(limits=LIMITS, timeout=None)
    measure.tick()
    return measure


# Samples


def test_a_run_with_limits_is_sampled_almost_at_once_and_one_sample_at_a_time():
    measure = Meter(limits=LIMITS, timeout=None)
    assert 0 < measure.next < 3
    assert measure(TimerFired, 0) == ""
    assert (measure.tick(), measure.next) == ("TAKE_SAMPLE", None)
    assert (measure(RunStepped, 3), measure.next) == ("", None)


@pytest.mark.parametrize(("use", "effects"), [(LITTLE, "REPORT_USE"), (None, "")])
def test_a_sample_is_reported_if_it_has_news_and_the_next_is_planned(use, effects):
    measure = sampling()
    assert measure(SampleTaken, 3, use, LITTLE) == effects
    assert measure.next > 3 and measure.tick() == "TAKE_SAMPLE"


@pytest.mark.parametrize("announces_changes", [False, True])
def test_a_tree_near_a_limit_is_sampled_often_even_while_nothing_changes(announces_changes):
    measure, near = sampling(), Use(cpu_time=1000 * MS)
    measure(SampleTaken, 5000, near, near, 4, announces_changes)
    measure(SampleTaken, 6000, None, near, 4)
    assert 6000 < measure.next <= 6010  # Four cores use up the margin of 40 ms in 10.


def test_a_system_that_announces_changes_needs_no_timer():
    measure = sampling()
    assert measure(SampleTaken, 3, LITTLE, LITTLE, 1, True) == "REPORT_USE AWAIT_CHANGE"
    assert (measure.next, measure(TreeChanged, 50)) == (None, "TAKE_SAMPLE")
    assert measure.next is None


def test_a_tree_is_sampled_during_its_grace_and_not_once_it_is_killed():
    measure = sampling()
    measure.run(events.Cancelled, 3)
    assert measure(TreeChanged, 4) == "TAKE_SAMPLE"
    measure.run(events.Cancelled, 5)
    assert measure(TreeChanged, 6) == ""


def test_a_finished_run_is_measured_no_more():
    measure = Meter(limits=LIMITS)
    measure.run.exit(1)
    measure.run.found(1)
    assert (measure(TimerFired, 9999), measure.state) == ("", MeterState(RunPhase.FINISHED))


# Snapshots


def test_a_sample_whose_peak_is_past_a_limit_waits_for_a_snapshot():
    measure = sampling()
    assert (measure(SampleTaken, 3, LITTLE, TOO_MUCH), measure.next) == ("TAKE_SNAPSHOT", 13)
    assert (measure(SnapshotTaken, 4, True), measure.next) == ("REPORT_USE", None)
    measure.run(events.Measured, 4, TOO_MUCH)
    assert (measure(RunStepped, 4), measure.next) == ("KEEP_SNAPSHOT", None)


def test_held_samples_share_one_snapshot_and_wait_for_it_ten_milliseconds_at_most():
    measure = Meter(limits=LIMITS, timeout=None, idle=watch_from(100 * MS, False, 0))
    measure.tick()
    assert measure(events.Sampled, 100, 0, Work()) == "TAKE_SNAPSHOT"
    assert (measure(SampleTaken, 105, TOO_MUCH, TOO_MUCH), measure.next) == ("", 110)
    assert (measure.tick(), measure.next) == ("SAMPLED REPORT_USE", None)


@pytest.mark.parametrize(
    ("complete", "kept"), [(True, "KEEP_SNAPSHOT"), (False, "KEEP_PARTIAL_SNAPSHOT")]
)
def test_the_snapshot_for_a_timeout_is_taken_ahead_of_the_deadline(complete, kept):
    measure = Meter()
    assert (measure.next, measure.tick(), measure.next) == (9800, "TAKE_SNAPSHOT", None)
    measure(SnapshotTaken, 9801, complete)
    assert measure.time_out() == kept


def test_a_snapshot_for_a_deadline_that_has_moved_is_not_kept():
    measure = Meter()
    measure.tick()
    measure(SnapshotTaken, 9801, True)
    measure.run(events.BudgetMoved, 9802, Deadline(Clock.BUDGET, 1000 * MS, 9900 * MS))
    measure(RunStepped, 9802)
    assert (measure.next, measure.time_out()) == (9850, "")


def test_a_tree_that_timed_out_is_measured_once_more_just_before_it_is_killed():
    measure = Meter()
    measure.time_out()
    assert (measure.next, measure.tick()) == (11_900, "TAKE_SNAPSHOT")
    measure(SnapshotTaken, 11_901, True)
    assert (measure.time_out(), measure.next) == ("", None)


def test_a_run_that_is_stopped_needs_no_snapshot():
    measure = Meter()
    measure.run(events.Stopped, 1)
    assert (measure(RunStepped, 1), measure.next) == ("", None)
