"""The test kit, as its users meet it."""

import enum
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from hypothesis import given, settings

import cuprum
from cuprum import File, Outcome, Secret, TimeoutExpired, cmd, run_sync, shell
from cuprum.testing import Script, simulate
from cuprum.testing.strategies import pipelines
from cuprum.unittests.support import run_program


def test_an_hour_passes_at_once(run, cuprum_world):
    cuprum_world.on("git", "fetch", script=Script().out("x\n").ignore_stop().sleep(3600))
    with pytest.raises(TimeoutExpired) as caught:
        run(cmd("git", "fetch", "origin"), timeout=600)
    (call,) = cuprum_world.calls
    assert (cuprum_world.now, call.argv) == (602, ("git", "fetch", "origin"))
    assert (caught.value.stdout, call.signals, call.returncode) == ("x\n", [15, 9], -9)


def test_the_longest_prefix_wins_and_a_list_is_used_in_turn(cuprum_world):
    cuprum_world.on("git", "push", script=[Script().exit(1), Script().exit(2)])
    cuprum_world.on("git", script=Script().exit(3))
    cuprum_world.on(shell("make"), script=Script().exit(4))
    targets = [["git", "push"], ["git", "push", "-f"], ["/bin/git", "push"], ["git"], shell("make")]
    assert [run_sync(target, check=False).returncode for target in targets] == [1, 2, 2, 3, 4]


@pytest.mark.parametrize("entry", [run_sync, cuprum.detach, lambda t: cuprum.run_many_sync([t])])
def test_a_command_without_a_script_lists_the_scripts(entry):
    with pytest.raises(AssertionError, match=r"`rm '\*\*\*'`.*`git fetch`"), simulate() as world:
        world.on("git", "fetch", script=Script())
        entry(cmd("git", "fetch") | cmd("rm", Secret("token")))
    assert world.calls == []


def test_a_missing_program(cuprum_world):
    cuprum_world.missing("git")
    with pytest.raises(cuprum.ProgramNotFound):
        run_sync(["git", "status"])


def test_calls_record_what_the_program_got(cuprum_world):
    cuprum_world.on("cat", script=Script().copy_stdin())
    cuprum_world.advance(5)
    run_sync(cmd("cat", Secret("token")), input="data", cwd="/no/such", env={"A": "b"})
    (call,) = cuprum_world.calls
    assert (call.stdin, call.cwd, call.env["A"], call.started_at) == (b"data", "/no/such", "b", 5)
    assert call.argv == ("cat", "token") and "token" not in repr(call)


def test_files_are_real(cuprum_world, tmp_path):
    (tmp_path / "in").write_text("new")
    cuprum_world.on("cat", script=Script().copy_stdin())
    run_sync(["cat"], stdin=tmp_path / "in", stdout=File(tmp_path / "out", atomic=True))
    assert (tmp_path / "out").read_text() == "new"


def test_waiting_for_ever_is_an_error_and_not_a_hang():
    with pytest.raises(AssertionError, match="for ever"), simulate() as world:
        run_sync(Script().hang().command())
    assert world.calls[0].returncode == -15


def test_tasks_wait_side_by_side(loop, cuprum_world):
    async def twice(seconds):
        for _ in range(2):
            await cuprum.run(Script().sleep(seconds).command())
        ends.append(cuprum_world.now)

    async def main():
        async with anyio.create_task_group() as group:
            for seconds in (30, 10, 20):
                group.start_soon(twice, seconds)

    ends = []
    loop(main)
    assert ends == [20, 40, 60]


def test_a_simulated_run_can_be_cancelled(loop, cuprum_world, seen):
    async def main():
        with anyio.move_on_after(0.01):
            await cuprum.run(Script().hang().ignore_stop().command())

    loop(main)
    assert (seen[-1].result.outcome, cuprum_world.now) == (Outcome.CANCELLED, 2)


def test_other_threads_are_simulated_too(cuprum_world):
    cuprum_world.on("not-real", script=Script().sleep(1).out("x"))
    with ThreadPoolExecutor(4) as pool:
        assert {result.stdout for result in pool.map(run_sync, [["not-real"]] * 50)} == {"x"}


def test_an_enclosing_budget_carries_over():
    with cuprum.budget(100), simulate() as world, pytest.raises(TimeoutExpired):
        run_sync(Script().hang().command())
    assert 50 < world.now <= 100


def test_leaving_the_world_stops_detached_runs(seen):
    with simulate():
        cuprum.detach(Script().hang().command())
    assert seen[-1].result.outcome is Outcome.STOPPED


def test_scripts_are_values():
    script = Script().out("é").sleep(1.5).hold_pipes().hang()
    assert eval(repr(script)) == script != script.exit(1)
    with pytest.raises(ValueError, match="unkillable"):
        script.unkillable().command()
    with pytest.raises(ValueError, match="255"):
        script.exit(256)


def test_a_code_may_be_a_member_of_an_enum():
    script = Script().exit(enum.IntEnum("Code", "BUSY").BUSY)
    assert run_sync(script.command(), check=False).returncode == 1 and eval(repr(script)) == script


def test_a_large_script_runs_for_real():
    assert run_sync(Script().out(b"\0\xff" * 100_000).command()).stdout_bytes == b"\0\xff" * 100_000


@settings(derandomize=True, deadline=None)
@given(pipelines())
def test_generated_pipelines_need_no_matching(target):
    with simulate() as world:
        (result,) = cuprum.run_many_sync([target], timeout=60, check=False).results
    assert world.now <= 62.5 and len(world.calls) == len(result.stages)


def test_importing_cuprum_loads_no_more_than_it_needs():
    heavy = "anyio psutil hypothesis pytest tqdm opentelemetry cuprum.testing logging asyncio"
    code = "import sys, cuprum; cuprum.run_sync(['true']); "
    code += f"print({set(heavy.split())} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("kind", ["process", "zombie", "descriptor", "thread"])
def test_the_leak_check_can_fail(kind):
    assert run_program("testing/leak", kind) == [kind.replace("zombie", "process")]


def test_the_leak_fixture_is_offered(cuprum_no_leaks):
    assert run_sync(["true"]).ok
