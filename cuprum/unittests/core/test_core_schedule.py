"""Which job of a batch may start, for any graph, any outcomes and any order of events."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuprum._core import batch
from cuprum._core.batch import Schedule
from cuprum._core.state import Outcome


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.integers(0, 9), st.integers(1, 3), st.data())
def test_every_job_ends_once_and_starts_only_when_it_may(count, limit, data):
    schedule, after, running, ended = Schedule(limit), [], set(), {}

    def note(jobs, outcome):
        for job in jobs:
            assert job not in ended and job not in running
            ended[job] = outcome

    def has_succeeded(job):
        return ended.get(job) is Outcome.SUCCEEDED

    while True:
        unstarted = [job for job in range(len(after)) if job not in running and job not in ended]
        ready = [job for job in unstarted if all(map(has_succeeded, after[job]))]
        expected = ready[0] if ready and len(running) < limit else None
        assert schedule.next_to_start() == expected
        moves = (
            ["add"] * (len(after) < count) + ["start"] * (expected is not None) + sorted(running)
        )
        if not moves:
            break
        move = data.draw(st.sampled_from(moves))
        if move == "add":
            earlier = st.sets(st.integers(0, len(after) - 1), max_size=3) if after else st.just(())
            after.append(data.draw(earlier))
            note(schedule.add(after[-1], False), Outcome.SKIPPED)
        elif move == "start":
            schedule.start_next()
            running.add(expected)
        else:
            outcomes = [Outcome.SUCCEEDED] * 3 + [Outcome.FAILED, Outcome.STOPPED]
            running.remove(move)
            note([move], outcome := data.draw(st.sampled_from(outcomes)))
            note(schedule.end(move, outcome), Outcome.SKIPPED)
    assert sorted(ended) == list(range(count))
    for job, outcome in ended.items():
        assert (outcome is Outcome.SKIPPED) == (not all(map(has_succeeded, after[job])))


@pytest.mark.parametrize("is_late", [False, True])
def test_only_a_dry_run_follows_a_dry_run(is_late):
    schedule = Schedule(1)
    schedule.add((), True)
    schedule.start_next()
    skipped = schedule.end(0, Outcome.SKIPPED) if is_late else []
    skipped += schedule.add([0], False) + schedule.add([0], True)
    skipped += [] if is_late else schedule.end(0, Outcome.SKIPPED)
    assert (skipped, schedule.next_to_start()) == ([1], 2)


@pytest.mark.parametrize("outcome", [Outcome.SUCCEEDED, Outcome.FAILED])
@pytest.mark.parametrize("stop_on_failure", [False, True, "now"])
def test_runs_in_flight_are_stopped_only_by_a_failure_under_now(stop_on_failure, outcome):
    tally = batch.after_run(batch.Tally(stop_on_failure, None), outcome, None)
    assert batch.stops_runs(tally) == ((stop_on_failure, outcome) == ("now", Outcome.FAILED))


SHAPES = {
    "chain": lambda job, count: [job - 1] if job else [],
    "fan out": lambda job, count: [0] if job else [],
    "fan in": lambda job, count: range(job) if job == count - 1 else [],
}


@pytest.mark.parametrize("outcome", [Outcome.SUCCEEDED, Outcome.FAILED])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_is_linear_in_the_number_of_jobs(shape, outcome):
    def lines_executed(count):
        lines = ended = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace

        schedule, previous = Schedule(4), sys.gettrace()
        sys.settrace(trace)
        try:
            for job in range(count):
                schedule.add(SHAPES[shape](job, count), False)
            while (job := schedule.next_to_start()) is not None:
                schedule.start_next()
                ended += 1 + len(schedule.end(job, outcome))
        finally:
            sys.settrace(previous)
        assert ended == count
        return lines

    assert lines_executed(10_000) < 10.5 * lines_executed(1000)
