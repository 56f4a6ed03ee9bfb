"""Limits, the pace of samples and the ledger, each rule by its plainest example."""

import pytest

from cuprum._core import events
from cuprum._core.idle import Work, judge, watch_from
from cuprum._core.limits import (
    Excess,
    Pace,
    ResourceLimits,
    Use,
    excess,
    pace_from,
    paced,
    snapshot_time,
)
from cuprum._core.state import Outcome, RunPhase
from cuprum._core.usage import Charge, Counters, Ledger, ProcessSample, Rusage, charge_of, memory_of
from cuprum.unittests.core.test_core_examples import MS, Run

LIMITS = ResourceLimits(10, 20, 30)
OVER = Use(11, 0, 0)

# The reducer


def test_a_limit_is_passed_only_beyond_its_value():
    assert (
        excess(LIMITS, Use(10, 20, 30))
        is excess(None, OVER)
        is excess(ResourceLimits(), OVER)
        is None
    )
    assert excess(LIMITS, Use(11, 21, 31)) == Excess("memory", 10, 11)
    assert excess(LIMITS, Use(0, 21, 31)) == Excess("cpu_time", 20, 21)
    assert excess(ResourceLimits(processes=30), Use(11, 21, 31)) == Excess("processes", 30, 31)


def test_past_a_limit_there_is_no_grace():
    run = Run(limits=LIMITS)
    assert run(events.Measured, 1, Use(10, 20, 30)) == ""
    assert run(events.Measured, 2, OVER) == "TERMINATE:0 KILL:0"
    assert (run.state.phase_ends, run.next) == (502 * MS, 7)
    assert run(events.Measured, 3, Use(99, 99, 99)) == "" and run.state.phase_ends == 502 * MS
    assert (run.exit(4, code=-9), run.found(5)) == ("SEARCH:0", "RELEASE:0 FINISH:0")
    assert run.verdict()[:3] == (Outcome.RESOURCE_LIMIT, -9, False)
    assert run.state.exceeded == Excess("memory", 10, 11)


@pytest.mark.parametrize("code", [0, 1])
def test_an_exit_that_reveals_too_much_use_is_no_success_and_no_failure(code):
    run = Run(limits=LIMITS)
    assert run(events.Exited, 1, 0, code, False, Use(0, 21, 0)) == "SEARCH:0"
    assert run.state.phase_ends == 501 * MS
    assert run.found(2, (7, None)) == "KILL_STRAY:7"
    assert (run.state.cause, run.state.failed_stage) == (Outcome.RESOURCE_LIMIT, None)


def test_such_an_exit_ends_the_other_stages():
    assert Run(2, limits=LIMITS)(events.Exited, 1, 0, 0, False, OVER) == "TERMINATE:1 KILL:1"


def test_a_limit_cuts_the_grace_of_a_timeout_short_and_leaves_its_outcome():
    run = Run(limits=LIMITS)
    run.tick()
    assert run(events.Measured, 10_001, OVER) == "KILL:0"
    assert (run.state.cause, run.state.exceeded) == (Outcome.TIMED_OUT, None)


def test_background_jobs_are_held_to_the_limits_too():
    run = Run(limits=LIMITS)
    run.exit(1, lingers=True)
    run(events.Measured, 2, OVER)
    assert (run.state.cause, run.state.phase) == (Outcome.RESOURCE_LIMIT, RunPhase.KILLING)


def test_a_sample_after_the_end_changes_nothing():
    run = Run(limits=LIMITS)
    run.exit(1)
    assert run(events.Measured, 2, OVER) == "" and run.verdict().outcome is Outcome.SUCCEEDED


def test_a_newer_process_is_progress_once():
    watch = judge(watch_from(100, True, 0), 50, 0, Work(newest=7))
    watch = judge(watch, 75, 0, Work(newest=0))
    assert watch.progress_at == 50
    assert judge(watch, 150, 0, Work(newest=7)) is None
    assert judge(watch, 150, 0, Work(newest=8)).progress_at == 150


# The pace

NOW = 1 << 40
STEP = 1 << 24
NO_LIMITS, NOTHING = ResourceLimits(), Use()


def gap(limits=NO_LIMITS, use=NOTHING, before=None, age=NOW, quiet=0, elapsed=1000, cores=1):
    pace = Pace(NOW - age, NOW - elapsed, NOW - quiet, use if before is None else before, 0)
    return paced(pace, limits, NOW, use, cores).sample_at - NOW


def test_samples_fall_on_a_grid():
    assert pace_from(5) == Pace(5, 5, 5, Use(), 1 << 21)
    after = paced(pace_from(5), NO_LIMITS, 16 * STEP + 9, OVER, 1)
    assert after == Pace(5, 16 * STEP + 9, 16 * STEP + 9, OVER, 17 * STEP)
    assert (gap(age=0), gap()) == (1 << 21, 1 << 29)


def test_a_young_tree_is_sampled_often_until_it_stops_changing():
    assert (gap(age=16 * STEP), gap(age=16 * STEP - 1)) == (STEP, STEP // 2)
    assert gap(age=16 * STEP, quiet=4 * STEP) == 4 * STEP
    assert gap(age=16 * STEP, quiet=4 * STEP, before=OVER) == STEP


def test_the_next_sample_comes_before_the_headroom_could_be_gone():
    memory = 8 * STEP - 64_000_000
    assert gap(ResourceLimits(memory=memory + 5), Use(memory=5)) == 4 * STEP
    assert gap(ResourceLimits(memory=memory + 5), Use(memory=6)) == 2 * STEP
    cpu = 3 * STEP - 40 * MS
    assert gap(ResourceLimits(cpu_time=cpu + 5), Use(cpu_time=5), cores=3) == STEP
    assert gap(ResourceLimits(cpu_time=cpu + 5), Use(cpu_time=6), cores=3) == STEP // 2
    assert gap(ResourceLimits(processes=14), Use(processes=5)) == 16 * STEP
    assert gap(ResourceLimits(processes=14), Use(processes=6)) == 8 * STEP
    assert gap(ResourceLimits(10**12, 10**12, 10**6), age=16 * STEP) == STEP


@pytest.mark.parametrize(("name", "headroom"), [("memory", 8), ("processes", 0)])
def test_a_tree_that_grows_fast_is_sampled_sooner(name, headroom):
    """Each has room for 8 more, since only the count of processes gets its margin here."""

    def growing(by, elapsed):
        before, use = Use(**{name: 1}), Use(**{name: 1 + by})
        return gap(ResourceLimits(**{name: 1 + by + headroom}), use, before, elapsed=elapsed)

    assert (growing(8, 2 * STEP), growing(8, 2 * STEP - 1)) == (STEP, STEP // 2)
    assert growing(1, 0) == 1 << 21 < growing(0, 0) == growing(-1, 0) == growing(1, NOW)


@pytest.mark.parametrize(("length", "lead"), [(10, 5), (100, 20), (1000, 50), (60_000, 200)])
def test_a_snapshot_is_taken_ahead_of_the_signal(length, lead):
    when = snapshot_time(length * MS, NOW)
    assert when == NOW - lead * MS and isinstance(when, int)


# The ledger


def seen(pid, parent=0, stage=0, started=0, peak=0, share=0, **counters):
    """Pids below 10 are stages."""
    return ProcessSample(
        pid, parent, started, "", stage, pid < 10, Counters(**counters), peak, share
    )


def ledger_of(*samples, exits=()):
    ledger = Ledger()
    for sampled in samples:
        ledger = ledger.with_sample(sampled, len(sampled))
    for stage, rusage in enumerate(exits):
        ledger = ledger.with_exit(stage, rusage)
    return ledger


def cpu(*samples, exits=()):
    return ledger_of(*samples, exits=exits).use().cpu_time


FAMILY = [seen(1, cpu=1), seen(10, 1, cpu=20), seen(11, 10, cpu=300)]


def test_a_child_counts_once_whether_or_not_it_is_waited_for():
    assert cpu() == 0 and cpu(FAMILY) == cpu(FAMILY, FAMILY) == cpu(FAMILY, []) == 321
    assert cpu(FAMILY, [seen(1, cpu=2)]) == 322
    assert cpu(FAMILY, [seen(1, cpu=2)], [seen(1, cpu=2, reaped_cpu=325)]) == 327
    assert cpu([seen(1, reaped_cpu=50), seen(10, 1, cpu=20)], [seen(1, reaped_cpu=50)]) == 70


def test_an_exit_counts_the_family_and_no_daemon():
    daemons = [seen(20, cpu=4000), seen(21, 20, cpu=50_000), seen(22, cpu=600_000)]
    for later in ([], [[]], [daemons[2:], []]):
        assert cpu(FAMILY + daemons, *later, exits=[Rusage(330, 0)]) == 654_330
        assert cpu(FAMILY + daemons, *later, exits=[Rusage(1, 0)]) == 654_321


def test_a_sample_or_an_exit_leaves_the_earlier_ledger_as_it_was():
    ledger = ledger_of(FAMILY, FAMILY[:2])
    ledger.with_sample([seen(20, cpu=5)], 1)
    ledger.with_exit(0, Rusage(999, 9))
    assert ledger == ledger_of(FAMILY, FAMILY[:2])


def test_an_orphan_leaves_the_family():
    assert cpu(FAMILY, [seen(1, cpu=1), seen(11, cpu=400)], exits=[Rusage(25, 0)]) == 425


def test_a_pid_that_is_used_again_is_another_process():
    assert cpu([seen(20, cpu=5, reaped_cpu=100)], [seen(20, started=1, cpu=2)]) == 107


def test_a_process_stays_with_the_stage_that_it_came_from():
    first = [seen(1, cpu=1), seen(2, stage=1, cpu=20), seen(10, 2, stage=None, cpu=100)]
    later = [seen(10, stage=None, cpu=300), seen(11, stage=None, cpu=4000)]
    ledger = ledger_of(first, later, exits=[Rusage(1, 7), Rusage(20, 8)])
    figures = [ledger.of_stage(0), ledger.of_stage(1), ledger.of_run([0, 1])]
    assert figures == [(1, 7), (320, 8), (4321, 8)]


def test_memory_and_processes_are_the_most_at_any_time():
    both = [seen(1, share=3, resident=4), seen(2, stage=1, share=3, resident=4)]
    assert ledger_of(both, both[:1]).use() == Use(6, 0, 2) and ledger_of([]).use() == Use()
    assert (memory_of(both), memory_of(both[:1]), memory_of([])) == (6, 4, 0)
    assert ledger_of(both, [], exits=[Rusage(0, 1)]).of_stage(0) == (0, 4)
    assert ledger_of([seen(1, peak=9)], []).use().memory == 9
    assert ledger_of(both, exits=[Rusage(0, 7)]).use().memory == 7
    assert ledger_of(both, exits=[Rusage(0, 7, True)]).use().memory == 6


def test_what_may_be_pages_of_files_is_in_the_peak_and_is_not_charged():
    mapper = seen(1, peak=90, share=70, resident=80)._replace(charge=Charge(whole=4, share=3))
    assert (charge_of([mapper]), charge_of([mapper] * 2), charge_of([])) == (4, 6, 0)
    assert (charge_of([seen(1, resident=4)]), charge_of([seen(1, share=3)] * 2)) == (4, 6)
    for at_exit, peak in ((1, 90), (99, 99)):
        ledger = ledger_of([mapper], [], exits=[Rusage(0, at_exit, peak_has_files=True)])
        assert (ledger.use().memory, ledger.of_run([0])) == (4, (0, peak))


def test_what_is_not_known_is_none():
    unknown, ledger = (None, None), ledger_of(exits=[Rusage(5, 6, left_others=True), None])
    assert ledger.of_run([]) == ledger.of_stage(0) == ledger.of_stage(2) == unknown
    assert ledger.saw_the_end is False
    ledger = ledger._replace(saw_the_end=True)
    assert (ledger.of_stage(0), ledger.of_run([0, 1])) == ((5, 6), unknown)
    assert ledger_of(exits=[Rusage(5, 6, True)]).of_stage(0) == (5, None)


def test_a_hidden_peak_does_not_matter_below_a_known_one():
    for hidden, peak in ((9, 9), (10, None)):
        assert ledger_of(exits=[Rusage(0, hidden, True), Rusage(0, 9)]).of_run([0, 1]) == (0, peak)


@pytest.mark.parametrize(("faults", "peak"), [(79, 5), (80, None)])
def test_a_sampled_peak_stands_if_nearly_all_page_faults_were_seen(faults, peak):
    first = [seen(1, faults=10), seen(10, 1, faults=25, peak=5), seen(11, 1, faults=15)]
    by_exit = ledger_of(first, [seen(1, faults=30)], exits=[Rusage(0, 99, True, faults)])
    last = [seen(1, faults=30, reaped_faults=faults - 30)]
    by_sample = ledger_of(first, last, [], exits=[Rusage(0, 99, True)])
    assert by_exit.of_stage(0) == by_sample.of_stage(0) == (0, peak)


def test_the_peak_of_a_run_adds_up_stages_that_ran_at_the_same_time():
    both = [seen(1, share=3, resident=4), seen(2, stage=1, share=3, resident=4)]
    assert ledger_of(both, [], exits=[Rusage(0, 4), Rusage(0, 4)]).of_run([0, 1]) == (0, 6)


def test_an_exit_that_reveals_too_much_use_names_the_limit():
    run = Run(limits=LIMITS)
    run(events.Exited, 1, 0, 0, False, OVER)
    assert run.state.exceeded == Excess("memory", 10, 11)
