"""Properties of budget arithmetic, the idle decision and the batch's stop decision."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cuprum._core import batch, deadlines
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.idle import Work, judge, watch_from
from cuprum._core.state import Outcome

seeded = settings(derandomize=True, deadline=None, max_examples=300)


@seeded
@given(
    st.integers(-1, 20), st.lists(st.sampled_from(["pause", "resume", "tick", "tick"]), max_size=60)
)
def test_a_budget_is_spent_only_while_nobody_has_paused_it(length, moves):
    now, pauses, rusage = 1000, 0, 0
    allowance = deadlines.grant(length, now)
    for move in moves:
        if move == "tick":
            now, rusage = now + 1, rusage + (not pauses)
        elif move == "pause":
            allowance, pauses = deadlines.pause(allowance, now), pauses + 1
        elif pauses:
            allowance, pauses = deadlines.resume(allowance, now), pauses - 1
        left, limit = max(length - rusage, 0), deadlines.as_deadline(allowance)
        assert deadlines.time_left(allowance, now) == left
        if pauses and left:
            assert limit is None
        else:
            assert limit[:2] == (Clock.BUDGET, length) and max(limit.expires_at - now, 0) == left


WINDOW = 4000


def idle_at(work_by, active_by=lambda now: 0, counts_work=True):
    """When the watch fires, for a tree with this history; None if it has not by 40,000."""
    watch = watch_from(WINDOW, counts_work, 0)
    while (now := watch.check_at) <= 40_000:
        if (watch := judge(watch, now, active_by(now), work_by(now))) is None:
            return now
        assert watch.check_at > now
    return None


@seeded
@given(st.integers(0, 100))
def test_cpu_is_progress_above_five_percent(percent):
    assert idle_at(lambda now: Work(now * percent // 100)) == (None if percent > 5 else WINDOW)


@seeded
@given(st.integers(1, 30_000), st.booleans())
def test_idle_comes_a_window_after_the_last_output(last, counts_work):
    assert idle_at(lambda now: Work(), lambda now: min(now, last), counts_work) == last + WINDOW


@seeded
@given(st.integers(1, 30_000))
def test_and_no_sooner_after_the_last_write(last):
    assert last + WINDOW <= idle_at(lambda now: Work(0, min(now, last))) < last + WINDOW * 1.25


def test_totals_that_fall_are_no_progress_and_hide_none():
    def history(after):
        return lambda now: Work(10**6, 10**6) if now <= 1000 else after(now)

    assert idle_at(history(lambda now: Work())) == 1000 + WINDOW
    assert idle_at(history(lambda now: Work(now, 0))) is None
    assert idle_at(history(lambda now: Work(0, now))) is None


def test_a_new_figure_of_a_socket_is_progress_and_one_that_stays_or_goes_is_not():
    def traffic(figures):
        return lambda now: Work(traffic=frozenset(figures(now).items()))

    assert idle_at(traffic(lambda now: {1: now, 2: 0})) is None
    steady = idle_at(traffic(lambda now: {1: 5, 2: 5}))
    assert steady == WINDOW * 1.25
    assert idle_at(traffic(lambda now: {1: 5, 2: 5} if now < WINDOW else {1: 5})) == steady


def test_samples_are_taken_only_when_they_could_matter():
    assert watch_from(WINDOW, False, 7).check_at == 7 + WINDOW
    assert watch_from(WINDOW + 1, True, 7).check_at == 7 + WINDOW // 4
    assert watch_from(3, True, 7).check_at == 8


RUNS = {
    "ok": (Outcome.SUCCEEDED, None),
    "failed": (Outcome.FAILED, None),
    "timed out": (Outcome.TIMED_OUT, Deadline(Clock.TIMEOUT, 1, 1)),
    "out of budget": (Outcome.TIMED_OUT, Deadline(Clock.BUDGET, 1, 1)),
}
times = st.none() | st.integers(0, 8)


@seeded
@given(st.lists(st.sampled_from(list(RUNS)), max_size=8), st.booleans(), times, times)
def test_a_batch_stops_for_the_right_reason(runs, stop_on_failure, stop_at, expires_at):
    """One run starts per unit of time."""
    limit = None if expires_at is None else Deadline(Clock.BUDGET, 1, expires_at)
    tally, ran = batch.Tally(stop_on_failure, stop_at), []
    for now, run in enumerate(runs):
        if batch.is_stopped(tally := batch.before_start(tally, now, limit)):
            break
        ran.append(run)
        tally = batch.after_run(tally, *RUNS[run])
    failures = {"failed", "timed out"}
    enders = {"out of budget"} | (failures if stop_on_failure else set())
    cuts = [len(runs), stop_at, expires_at, *(n + 1 for n, run in enumerate(runs) if run in enders)]
    assert len(ran) == min(cut for cut in cuts if cut is not None)
    if ran == runs and enders.isdisjoint(ran):
        assert batch.reason(tally) == "completed"
    else:
        assert batch.reason(tally) == ("budget" if failures.isdisjoint(ran) else "failure")


def test_only_now_stops_the_runs_in_flight_and_only_after_a_failure():
    failed = [batch.Tally(each, None, found_failure=True) for each in (False, True, "now")]
    assert [batch.stops_runs(tally) for tally in failed] == [False, False, True]
    assert not batch.stops_runs(batch.Tally("now", None))


def test_an_overload_lasts_twice_a_timers_lateness_beyond_half_a_second_and_ten_seconds_at_most():
    def seconds_of_overload(lateness):
        due, now = 10**9, round((1 + lateness) * 10**9)
        return max(deadlines.overloaded_until(due, now) - now, 0) / 10**9

    assert [seconds_of_overload(each) for each in (0, 0.5, 1, 3, 60)] == [0, 0, 1, 5, 10]
