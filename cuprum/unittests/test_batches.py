import gc
import sys
import tracemalloc
from functools import partial

import anyio
import pytest

import cuprum
from cuprum import BatchFailed, Outcome, budget, run_many_sync, shell
from cuprum.events import Finished, Started
from cuprum.testing import Script
from cuprum.unittests.support import eventually_async, in_time, on_loop, sizes


@pytest.fixture(params=["blocking", "asyncio", "trio"])
def run_many(request):
    if request.param == "blocking":
        return run_many_sync
    return lambda *a, **options: on_loop(request.param, partial(cuprum.run_many, *a, **options))


def step(seconds, code=0):
    return Script().sleep(seconds).exit(code).command()


def outcomes(batch):
    return " ".join(result.outcome.name for result in batch.results)


def test_real_results_come_in_input_order(run_many):
    order = []
    targets = [shell("sleep .3; echo $V 0"), *(shell("echo $V $1", n) for n in range(1, 20))]
    batch = run_many(targets, limit=4, env={"V": "v"}, on_result=lambda n, result: order.append(n))
    assert [result.stdout for result in batch.results] == [f"v {n}\n" for n in range(20)]
    assert (batch.ok, batch.reason, batch.failures) == (True, "completed", [])
    assert sorted(order) == list(range(20))


def test_targets_are_taken_lazily_and_at_most_limit_run(run_many, cuprum_world):
    taken_at = []

    def targets():
        for _ in range(7):
            taken_at.append(cuprum_world.now)
            yield step(10)

    assert run_many(targets(), limit=3).ok
    assert taken_at == [call.started_at for call in cuprum_world.calls] == [0, 0, 0, 10, 10, 10, 20]


def test_a_failure_starts_no_more_and_lets_the_others_finish(run_many, cuprum_world):
    with pytest.raises(BatchFailed, match="1 of 4 runs failed, and 2 never started") as caught:
        run_many([step(9), step(1, 3), step(1), step(1)], limit=2)
    batch = caught.value.batch
    assert outcomes(batch) == "SUCCEEDED FAILED SKIPPED SKIPPED"
    assert (batch.reason, batch.failures, caught.value.result.returncode) == ("failure", [1], 3)


@pytest.mark.parametrize("stop_on_failure", [True, False])
def test_a_failure_in_the_step_that_crosses_stop_after_is_the_reason(cuprum_world, stop_on_failure):
    options = {"limit": 1, "stop_after": 15, "stop_on_failure": stop_on_failure, "check": False}
    batch = run_many_sync([step(10), step(10, 1), step(10)], **options)
    assert (batch.reason, outcomes(batch)) == ("failure", "SUCCEEDED FAILED SKIPPED")


def test_stop_after_lets_running_work_finish(run_many, cuprum_world):
    batch = run_many([step(10)] * 3, limit=1, stop_after=15, check=False)
    assert (batch.reason, outcomes(batch)) == ("budget", "SUCCEEDED SUCCEEDED SKIPPED")
    assert (batch.ok, batch.failures, cuprum_world.now) == (False, [], 20)
    assert run_many([step(10)] * 2, limit=1, stop_after=15).reason == "completed"


def test_one_hung_or_missing_step_is_one_entry(run_many):
    targets = [["true"], ["sleep", 30], ["no-such-program"], ["true"]]
    with in_time():
        batch = run_many(targets, limit=1, timeout=1, stop_on_failure=False, check=False)
    assert outcomes(batch) == "SUCCEEDED TIMED_OUT SPAWN_FAILED SUCCEEDED"
    assert (batch.reason, batch.failures) == ("completed", [1, 2])


def test_an_expired_budget_ends_them_all_within_one_grace(run_many, cuprum_world):
    stubborn = Script().ignore_stop().hang().command()
    with budget(100):
        batch = run_many([step(1), *[stubborn] * 4], limit=3, check=False)
    assert outcomes(batch) == "SUCCEEDED TIMED_OUT TIMED_OUT TIMED_OUT SKIPPED"
    assert (batch.reason, cuprum_world.now) == ("budget", 102)


def test_cancellation_ends_them_all_together(loop, cuprum_world, seen):
    async def main():
        with anyio.move_on_after(0.05):
            await cuprum.run_many([Script().ignore_stop().hang().command()] * 9, limit=5)

    loop(main)
    assert [e.result.outcome for e in seen if isinstance(e, Finished)] == [Outcome.CANCELLED] * 5
    assert cuprum_world.now == 2


def test_cancelling_an_endless_real_batch(loop, seen):
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(partial(cuprum.run_many, iter(lambda: ["sleep", 30], None), limit=5))
            await eventually_async(lambda: sum(isinstance(e, Started) for e in seen) == 5)
            group.cancel_scope.cancel()

    with in_time():
        loop(main)
    assert sum(isinstance(event, Finished) for event in seen) == 5


def test_the_callers_own_error_ends_the_batch(run_many):
    with in_time(), pytest.raises(TypeError, match="bare string"):
        run_many(iter([["sleep", 30], "oops"]), limit=2)
    with in_time(), pytest.raises(ZeroDivisionError):
        run_many([["sleep", 30], ["true"]], limit=2, on_result=lambda *_: 1 / 0)


@pytest.mark.parametrize(
    ("targets", "options", "words"),
    [
        ([["true"], "oops"], {}, "bare string"),
        (cuprum.cmd("true"), {}, "targets"),
        ([["true"]], {"limit": 0}, "limit"),
        ([["true"]], {"input": iter(["a"])}, "input"),
        ([["true"]], {"stdout": cuprum.File("one for all")}, "overwrite stdout"),
    ],
)
def test_mistakes_start_nothing(targets, options, words, seen):
    with pytest.raises((TypeError, ValueError), match=words):
        run_many_sync(targets, **options)
    assert seen == []


def test_progress(capsys, monkeypatch):
    run_many_sync([["true"]] * 3, progress=True)
    assert "3/3" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        run_many_sync([["true"]], progress=True)


@sizes("runs", 200, 1000)
def test_memory_grows_only_by_the_results(runs):
    held = {}

    def note(index, result):
        if index in (100, 100 + runs):
            gc.collect()
            held[index] = tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with budget(1000):
            run_many_sync((["true"] for _ in range(150 + runs)), timeout=1000, on_result=note)
    finally:
        tracemalloc.stop()
    assert (held[100 + runs] - held[100]) / runs < 2000
