"""Retries, mostly on the simulator's clock, and jobs in a batch."""

import asyncio
import os

import pytest

import cuprum
from cuprum import CommandFailed, File, Job, Outcome, Retry, TimeoutExpired, cmd, run_sync, shell
from cuprum.testing import Script
from cuprum.unittests.support import eventually_async, in_time, run_program

FAILS, HANGS, WORKS = Script().sleep(1).exit(1), Script().hang(), Script().out("done")


def starts(world):
    return [round(call.started_at, 1) for call in world.calls]


def test_the_waits_double_and_each_attempt_has_its_own_timeout(run, cuprum_world):
    cuprum_world.on("job", script=[FAILS, HANGS, FAILS, WORKS])
    result = run(["job"], retry=Retry(5, backoff=10), timeout=100)
    assert (result.stdout, starts(cuprum_world)) == ("done", [0, 11, 131, 172])
    assert [each.outcome.name for each in result.earlier] == ["FAILED", "TIMED_OUT", "FAILED"]


def test_the_last_failure_is_raised_and_each_attempt_is_finished_once(cuprum_world, seen):
    cuprum_world.on("job", script=FAILS)
    with pytest.raises(CommandFailed, match="this was attempt 3") as caught:
        run_sync(["job"], retry=Retry(3))
    finished = [event.result for event in seen if hasattr(event, "result")]
    assert [len(each.earlier) for each in finished] == [0, 1, 2]
    assert finished[-1] is caught.value.result and cuprum_world.now == 6


def test_when_decides(cuprum_world):
    cuprum_world.on("job", script=[Script().exit(75), Script().exit(1), WORKS])
    retry = Retry(9, when=lambda result: result.returncode == 75)
    assert run_sync(["job"], retry=retry, check=False).returncode == 1


@pytest.mark.parametrize(("script", "began"), [(FAILS, [0, 11]), (HANGS, [0])])
def test_a_budget_covers_every_attempt_and_wait(cuprum_world, script, began):
    cuprum_world.on("job", script=script)
    with cuprum.budget(25), pytest.raises(TimeoutExpired) as caught:
        run_sync(["job"], retry=Retry(9, backoff=10))
    assert (caught.value.clock, starts(cuprum_world), round(cuprum_world.now)) == (
        "budget",
        began,
        25,
    )


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (["missing"], {}),
        (["job"], {"max_output": 1}),
        (["job"], {"on_line": int}),
        (cmd("job") | cuprum.transform(lambda lines: map(int, lines)), {}),
    ],
)
def test_what_would_only_happen_again_is_not_retried(cuprum_world, seen, target, options):
    cuprum_world.missing("missing")
    cuprum_world.on("job", script=WORKS)
    with pytest.raises((cuprum.CuprumError, ValueError)):
        run_sync(target, retry=Retry(3), **options)
    assert sum(hasattr(event, "result") for event in seen) == 1


def test_a_callbacks_error_is_not_retried_when_a_timeout_came_first(cuprum_world):
    cuprum_world.on("job", script=[Script().out("no line end").hang(), Script().out("1")])
    with pytest.raises(ValueError, match="no line end"):
        run_sync(["job"], retry=Retry(2), timeout=1, on_line=int)
    assert len(cuprum_world.calls) == 1


@pytest.mark.parametrize("script", ["exec sleep 30", "exit 1"])
def test_a_cancellation_ends_an_attempt_or_a_wait_for_good(seen, script):
    async def main():
        task = asyncio.create_task(cuprum.run(shell(script), retry=Retry(3, backoff=30)))
        await eventually_async(lambda: len(seen) == (3 if script == "exit 1" else 1))
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    with in_time():
        assert asyncio.run(main()) and len({event.run_id for event in seen}) == 1


def test_input_is_sent_again_and_only_the_successful_attempt_is_committed(every_run, tmp_path):
    script = shell("cat; echo >>tries; wc -l <tries; cat out; test $(wc -l <tries) = 3")
    (tmp_path / "out").write_text("old")
    options = {"input": ["in", "put "], "stdout": File(tmp_path / "out", atomic=True)}
    every_run(script, cwd=tmp_path, retry=Retry(3, backoff=0.01), **options)
    assert (tmp_path / "out").read_text().split() == ["input", "3", "old"]
    assert sorted(os.listdir(tmp_path)) == ["out", "tries"]


def test_what_cannot_be_retried_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for options in ({"input": iter("a")}, {"stdin": cuprum.INHERIT}, {"stdin": tmp_path / "fifo"}):
        with pytest.raises(ValueError, match="retry needs input that can be read again"):
            run_sync(["cat"], retry=Retry(2), **options)
    with pytest.raises(ValueError, match="retry does not work with start"):
        cuprum.start(["true"], retry=Retry(2))
    for arguments, name in (((0,), "attempts"), ((2, None), "backoff"), ((2, 1, 3), "when")):
        with pytest.raises((TypeError, ValueError), match=name):
            Retry(*arguments)


def test_a_signal_to_the_host_ends_a_wait_in_another_thread():
    assert run_program("compose/signal_during_backoff") == ["Interrupted"]


def test_jobs_have_their_own_options_and_others_run_while_one_waits(cuprum_world, tmp_path):
    cuprum_world.on("flaky", script=[FAILS, WORKS])
    cuprum_world.on("slow", script=Script().sleep(5).out("slow"))
    jobs = [
        Job(["flaky"], label="flaky", retry=Retry(2, backoff=60)),
        Job(["slow"], timeout=9, stdout=File(tmp_path / "out", atomic=True)),
        ["slow"],
    ]
    order = []
    options = {"limit": 3, "timeout": 2, "stop_on_failure": False, "check": False}
    batch = cuprum.run_many_sync(jobs, on_result=lambda index, _: order.append(index), **options)
    assert [(each.label, each.ok) for each in batch.results] == [
        ("flaky", True), (None, True), (None, False)
    ]  # fmt: skip
    assert (order, (tmp_path / "out").read_text()) == ([2, 1, 0], "slow")


def test_a_mistake_in_a_job_starts_nothing(seen):
    with pytest.raises(TypeError, match="did you mean 'timeout'"):
        Job(["true"], timeuot=1)
    with pytest.raises(ValueError, match="grace"):
        cuprum.run_many_sync([["true"], Job(["true"], grace=-1)])
    assert not seen


def test_an_interrupted_batch_reports_every_run_that_started(cuprum_world):
    cuprum_world.on("hangs", script=HANGS)
    cuprum_world.on("flaky", script=FAILS)
    cuprum_world.on("last", script=Script().sleep(5))
    reported = []

    def on_result(index, result):
        reported.append((index, result.outcome))
        if index == 2:
            raise KeyboardInterrupt

    targets = [["hangs"], Job(["flaky"], retry=Retry(2, backoff=60)), ["last"], ["hangs"]]
    with pytest.raises(KeyboardInterrupt):
        cuprum.run_many_sync(targets, limit=3, on_result=on_result)
    assert reported == [(2, Outcome.SUCCEEDED), (0, Outcome.CANCELLED), (1, Outcome.FAILED)]


def test_a_batch_waits_for_descriptors():
    assert run_program("compose/batch_short_of_descriptors") == ["60", "True"]


def test_a_retry_in_a_batch_waits_for_descriptors():
    assert run_program("compose/retry_short_of_descriptors") == ["FAILED", "1"]
