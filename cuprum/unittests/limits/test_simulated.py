"""Usage, limits and trees in virtual time."""

import pytest

import cuprum
from cuprum import PIPE, Limits, Usage, cmd, run_sync
from cuprum.testing import Script, simulate
from cuprum.unittests.limits.helpers import MB, exceeded


def test_usage(cuprum_world, run):
    cuprum_world.on("a", script=Script().use_memory(5 * MB).work(2).use_memory(MB))
    cuprum_world.on("b", script=Script().use_memory(4 * MB).work(1).sleep(5))
    result = run(cmd("a") | cmd("b"))
    assert [stage.usage for stage in result.stages] == [Usage(2, 6 * MB), Usage(1, 4 * MB)]
    assert result.usage == Usage(3, 6 * MB)
    assert run(cmd("a") | cmd("b"), limits=Limits()).usage == Usage(3, 9 * MB)


def test_each_limit(cuprum_world, run):
    cuprum_world.on("job", script=Script().work(3).use_memory(9).sleep(1).hold_pipes().hang())
    for limits, used, at in (
        ({"cpu_time": 2}, 2, 2),
        ({"memory": 8}, 9, 3),
        ({"processes": 1}, 2, 4),
    ):
        error = exceeded(run, ["job"], **limits)
        assert (error.used, error.result.duration) == pytest.approx((used, at), abs=0.04)
        assert {each.name for each in error.result.tree} == {"job"}


def test_memory_that_is_taken_just_before_the_exit(cuprum_world):
    error = exceeded(run_sync, Script().sleep(1).use_memory(9).command(), memory=8)
    assert (error.used, error.result.returncode) == (9, 0)


def test_a_limit_still_holds_during_the_grace_of_a_timeout(cuprum_world):
    script = Script().ignore_stop().sleep(3).use_memory(9).hang().command()
    with pytest.raises(cuprum.TimeoutExpired):
        run_sync(script, timeout=1, grace=60, limits=Limits(memory=8))
    assert cuprum_world.now == 3


@pytest.mark.parametrize("script", [Script().hang(), Script().work(None)])
def test_sampling_does_not_hide_a_wait_without_end(script):
    with pytest.raises(AssertionError, match="wait for ever"), simulate():
        run_sync(script.command(), limits=Limits(memory=8))


def test_trees(cuprum_world):
    cuprum_world.on("cat", script=Script().copy_stdin())
    cuprum_world.on("/bin/job", script=Script().hold_pipes().use_memory(7).work(None))
    with cuprum.start(cmd("cat") | cmd("cat") | cmd("/bin/job"), stdin=PIPE, timeout=60) as process:
        assert [(each.name, each.waiting_for, each.memory) for each in process.tree()] == [
            ("cat", "input", 0),
            ("cat", "pipe", 0),
            ("job", None, 7),
            ("job", "sleep", 0),
        ]
        with pytest.raises(cuprum.TimeoutExpired, match=r"\| job +60s of CPU\n +\|   job +sleep"):
            process.wait_sync()
    assert cuprum_world.now == 60


def test_the_snapshot_follows_a_budget_that_was_paused(cuprum_world):
    script = Script().sleep(5).use_memory(7).hang().command()
    with cuprum.budget(1) as clock, pytest.raises(cuprum.TimeoutExpired) as caught:
        with cuprum.start(script) as process:
            cuprum_world.advance(0.5)
            with clock.paused():
                cuprum_world.advance(10)
            process.wait_sync()
    assert [each.memory for each in caught.value.result.tree] == [7]


def test_a_batch_goes_on_past_a_limit(cuprum_world):
    targets = [Script().use_memory(size).command() for size in (9, 1)]
    options = {"limits": Limits(memory=8), "check": False, "stop_on_failure": False}
    batch = cuprum.run_many_sync(targets, **options)
    assert [result.outcome.value for result in batch.results] == ["resource_limit", "succeeded"]
