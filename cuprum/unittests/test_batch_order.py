"""Jobs that follow others, and a batch that stops at once."""

import os

import pytest

from cuprum import BatchFailed, Job, Retry, run_many_sync, shell
from cuprum.unittests.support import in_time
from cuprum.unittests.test_batches import outcomes, run_many, step  # noqa: F401


def test_a_job_can_use_what_an_earlier_one_has_made(run_many, tmp_path):  # noqa: F811
    build = Job(shell("sleep .1; mkdir out; printf '#!/bin/sh\\necho hi' >out/p; chmod +x out/p"))
    test = Job(["./p"], cwd=tmp_path / "out", after=[build])
    assert run_many([build, test], limit=4, cwd=tmp_path).results[1].stdout == "hi\n"


@pytest.mark.parametrize("given_as", [list, iter])
def test_a_waiting_job_takes_no_place(cuprum_world, given_as):
    slow, quick = Job(step(10)), Job(step(1))
    jobs = [slow, Job(step(1), after=[slow]), quick, Job(step(1), after=[slow, quick]), step(2)]
    batch = run_many_sync(given_as(jobs), limit=2)
    began = batch.results[0].started_at
    assert [round(each.started_at - began) for each in batch.results] == [0, 10, 0, 10, 1]


@pytest.mark.parametrize("limit", [1, 3])
def test_a_failure_skips_all_that_follow_it_and_no_other(cuprum_world, limit):
    broken, fine, reported = Job(step(1, 3)), Job(step(2)), []
    child = Job(step(1), after=[fine, broken], label="child")
    jobs = [broken, fine, child, Job(step(1), after=[child]), Job(step(1), after=[fine])]
    with pytest.raises(BatchFailed, match="1 of 5 runs failed, and 2 never started\n") as caught:
        run_many_sync(
            jobs, limit=limit, stop_on_failure=False, on_result=lambda n, _: reported.append(n)
        )
    batch = caught.value.batch
    assert outcomes(batch) == "FAILED SUCCEEDED SKIPPED SKIPPED SUCCEEDED"
    assert (batch.results[2].label, reported, len(cuprum_world.calls)) == ("child", [0, 1, 4], 3)


def test_jobs_that_wait_when_time_runs_out_get_a_result(cuprum_world):
    first = Job(step(10))
    jobs = [first, Job(step(1), after=[first]), step(1)]
    batch = run_many_sync(jobs, limit=2, stop_after=5, check=False)
    assert (outcomes(batch), batch.reason) == ("SUCCEEDED SKIPPED SUCCEEDED", "budget")


def test_a_job_that_is_given_twice_has_to_succeed_twice(cuprum_world):
    twice = Job(step(5))
    run_many_sync([twice, twice, Job(step(1), after=[twice])], limit=1)
    assert [call.started_at for call in cuprum_world.calls] == [0, 5, 10]


def test_a_dry_run_traces_the_jobs_in_order(capsys):
    first = Job(["first"])
    run_many_sync([first, Job(["second"], after=[first])], limit=2, dry_run=True)
    assert capsys.readouterr().err == "+ first\n+ second\n"


def test_after_has_to_name_an_earlier_job(cuprum_world):
    later = Job(step(1))
    jobs = [step(1), Job(step(1), after=[later]), later]
    with pytest.raises(ValueError, match=r"after\[0\] of target 1 names no earlier job"):
        run_many_sync(jobs)
    assert not cuprum_world.calls
    with pytest.raises(ValueError, match="names no earlier job"):
        run_many_sync(iter(jobs))
    for after in (later, "build", ["build"], [step(1)], None):
        with pytest.raises(TypeError, match="after must"):
            Job(step(1), after=after)


def test_now_stops_the_runs_in_flight(run_many, tmp_path):  # noqa: F811
    os.mkfifo(tmp_path / "fifo")
    jobs = [["sleep", 30], Job(["cat"], stdin=tmp_path / "fifo"), shell("exit 3"), ["true"]]
    words = "1 of 4 runs failed, 2 were stopped, and 1 never started"
    with in_time(), pytest.raises(BatchFailed, match=words) as caught:
        run_many(jobs, limit=3, stop_on_failure="now", timeout=30)
    batch = caught.value.batch
    assert outcomes(batch) == "STOPPED STOPPED FAILED SKIPPED"
    assert (batch.failures, batch.reason, caught.value.result.returncode) == ([2], "failure", 3)


def test_now_ends_retries_too(cuprum_world):
    retry = Retry(5, backoff=50)
    jobs = [Job(step(1, 1), retry=retry), Job(step(20, 1), retry=retry), step(5, 2)]
    batch = run_many_sync(jobs, limit=3, stop_on_failure="now", check=False)
    assert outcomes(batch) == "FAILED STOPPED FAILED"
    assert (len(cuprum_world.calls), cuprum_world.now) == (3, 5)


@pytest.mark.parametrize(("value", "error"), [("later", ValueError), (1, TypeError)])
def test_stop_on_failure_is_checked(value, error):
    with pytest.raises(error, match="must be True, False or 'now'"):
        run_many_sync([], stop_on_failure=value)
