"""Each kind of fault, what ``every_fault`` counts as a finding, and commands that really run."""

import asyncio
import re
import subprocess
import sys
from contextlib import suppress
from functools import partial
from unittest.mock import ANY

import anyio
import pytest
from hypothesis import Phase, find, given, settings

import cuprum
from cuprum import CuprumError, Outcome, Retry, Secret, Via, cmd, run_sync, shell
from cuprum.testing import Fault, Script, every_fault, simulate, strategies
from cuprum.unittests.support import alive, eventually

WORK = Script().sleep(10).out("abcd").sleep(10)
seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("kind", "error", "expected"),
    [
        ("fail", cuprum.CommandFailed, (0, "", 1, 0)),
        ("fail_after", cuprum.CommandFailed, (1, "abcd", 1, 20)),
        ("crash", cuprum.CommandFailed, (1, "ab", -9, 10)),
        ("hang", cuprum.TimeoutExpired, (0, "", -9, 62)),
        ("missing", cuprum.ProgramNotFound, (0, "", None, 0)),
        ("disconnect", cuprum.ConnectionFailed, (1, "abcd", None, 20)),
    ],
)
def test_what_each_fault_does(run, kind, error, expected):
    made = []
    with simulate(faults=[Fault(1, kind), Fault(7, "fail")]) as world:
        world.on("before", script=Script())
        world.on("job", script=lambda call: made.append(call) or WORK)
        run(["before"])
        with pytest.raises(error) as caught:
            run(["job"], timeout=60, via=Via.ssh("web1"))
    result = caught.value.result
    assert (len(made), result.stdout, result.returncode, world.now) == expected
    assert world.faults == [Fault(1, kind)]


def test_an_interrupt_is_a_ctrl_c_to_a_blocking_caller_and_ends_with_the_world(seen):
    with simulate(faults=[Fault(0, "interrupt")]) as world:
        run_sync(WORK.command())
        pytest.fail("it was not interrupted")
    result = seen[-1].result
    assert (result.outcome, result.stdout, world.calls[0].signals) == (Outcome.CANCELLED, "ab", [2])


@pytest.mark.parametrize("runner", ["world", "asyncio"])
def test_an_interrupt_cancels_a_task(runner):
    async def main():
        try:
            await cuprum.run(WORK.command())
        except asyncio.CancelledError:
            cancelled.append(world.calls[0].signals)
            raise

    cancelled = []
    with simulate(faults=[Fault(0, "interrupt")]) as world:
        world.run(main) if runner == "world" else asyncio.run(main())
    assert cancelled == [[15]]


def test_under_trio_a_clean_up_command_needs_a_shield():
    async def scenario(world, shield):
        world.on(script=Script())
        try:
            try:
                await cuprum.run(["work"])
            finally:
                with anyio.CancelScope(shield=shield):
                    await cuprum.run(["unlock"])
        finally:
            assert world.calls[-1].argv == ("unlock",), "still locked"

    every_fault(partial(scenario, shield=True), kinds=["interrupt"], backend="trio")
    with pytest.raises(AssertionError, match="`work`, is interrupted: still locked"):
        every_fault(partial(scenario, shield=False), kinds=["interrupt"], backend="trio")


def test_it_does_not_pass_without_having_tried_a_fault():
    with pytest.raises(AssertionError, match=r"none of the kinds \['disconnect'\] applies"):
        every_fault(lambda world: run_sync(WORK.command()), kinds=["disconnect"])


def test_a_real_ctrl_c_is_never_swallowed():
    def scenario(world):
        try:
            run_sync(WORK.command())
        finally:
            if world.faults:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        every_fault(scenario, kinds=["interrupt"])


def test_a_missing_stage_keeps_the_whole_pipeline_from_starting_and_a_retry_is_a_new_call():
    with simulate(faults=[Fault(1, "missing"), Fault(2, "fail"), Fault(3, "disconnect")]) as world:
        world.on(script=Script())
        with pytest.raises(cuprum.ProgramNotFound, match="'b' was not found"):
            run_sync(cmd("a") | cmd("b"))
        run_sync(["c"], retry=Retry(3))
    assert [(each.argv[0], each.returncode) for each in world.calls] == [("c", 1), ("c", 0)]
    assert len(world.faults) == 2


def test_a_crash_leaves_half_a_file(tmp_path):
    with simulate(faults=[Fault(0, "crash")]):
        run_sync(Script().write_file(tmp_path / "file", "abcd").command(), check=False)
    assert (tmp_path / "file").read_text() == "ab"


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match=r"one of fail, .* not 'explode'"):
        Fault(0, "explode")
    with pytest.raises(ValueError, match="call"):
        Fault(-1, "fail")
    with pytest.raises(TypeError, match="list of Fault"), simulate(faults=["fail"]):
        pass
    with pytest.raises(AssertionError, match="ran no simulated command"):
        every_fault(lambda world: None)
    with pytest.raises(AssertionError, match=r"^fails with no fault: no script matches `git`"):
        every_fault(lambda world: run_sync(["git"]))
    with pytest.raises(AssertionError, match="fails with no fault: SystemExit: 0"):
        every_fault(lambda world: sys.exit(0))
    once = [WORK.command()]
    with pytest.raises(AssertionError, match="is the scenario repeatable"):
        every_fault(lambda world: once and run_sync(once.pop()))


def failing_function(call):
    raise AssertionError("it ran twice")


@pytest.mark.parametrize("script", [Script().hang(), failing_function, None])
def test_the_code_under_test_cannot_swallow_a_failure_of_the_test(script):
    with pytest.raises(AssertionError, match=r"for ever|ran twice|no script"), simulate() as world:
        world.on("job" if script else "other", script=script or Script())
        with suppress(Exception):
            run_sync(["job"])


def findings(handler, kinds=("fail",)):
    def scenario(world):
        world.on("job", script=Script())
        try:
            run_sync(["job", Secret("token")], timeout=5)
        except CuprumError as error:
            handler(error)

    try:
        every_fault(scenario, kinds=kinds)
    except AssertionError as error:
        return str(error).splitlines()
    return []


def wrap(error):
    raise RuntimeError("the deploy failed") from error


def test_a_finding_names_the_command_the_fault_and_the_error():
    assert findings(lambda error: {}["key"], ["missing", "fail"]) == [
        "fails when call 0, `job '***'`, exits 1 at once: KeyError: 'key'"
        "  [Fault(call=0, kind='fail')]",
        "fails when call 0, `job '***'`, is not found: KeyError: 'key'"
        "  [Fault(call=0, kind='missing')]",
    ]


def test_only_an_error_that_reports_the_fault_is_expected(tmp_path):
    assert findings(wrap) == findings(lambda error: sys.exit(f"failed: {error}")) == []
    assert findings(lambda error: sys.exit(0))
    assert findings(lambda error: (tmp_path / "lock").unlink(), ["missing"])
    assert findings(lambda error: pytest.fail("no"))


@seeded
@given(strategies.faults())
def test_no_mix_of_faults_escapes_the_world(faults):
    with simulate(faults=faults) as world, suppress(CuprumError):
        for _ in range(5):
            run_sync(WORK.command(), timeout=60, retry=Retry(2))
    assert set(world.faults) <= set(faults) and None not in [c.returncode for c in world.calls]


def test_faults_shrink_to_the_fewest():
    def defeats_a_retry(faults):
        with simulate(faults=faults):
            return not run_sync(WORK.command(), retry=Retry(2), check=False).ok

    found = find(strategies.faults(kinds=["fail"]), defeats_a_retry, settings=seeded)
    assert found == [Fault(0, "fail"), Fault(1, "fail")]


def test_what_hypothesis_prints_can_be_pasted():
    @settings(seeded, phases=[Phase.generate, Phase.shrink])
    @given(script=strategies.scripts(), faults=strategies.faults())
    def test(script, faults):
        assert not (faults and "hang" in repr(script))

    with pytest.raises(AssertionError) as caught:
        test()
    printed = "\n".join(caught.value.__notes__)
    arguments = eval("dict" + re.search(r"\(\n.*?\n\)", printed, re.DOTALL)[0])
    assert arguments == {"script": Script().hang(), "faults": [Fault(0, "fail")]}
    assert "Script().hang()" in printed


def test_any_and_a_regex_each_match_one_argument(cuprum_world):
    cuprum_world.on("git", "-C", "/srv", "fetch", script=Script().exit(1))
    cuprum_world.on("git", "-C", ANY, "fetch", script=Script().exit(2))
    cuprum_world.on("git", re.compile(r"v\d"), script=Script().exit(3))
    cuprum_world.on("git", script=Script().exit(4))
    tails = [["-C", "/srv", "fetch"], ["-C", "a\nb", "fetch", "-p"], ["v1"], ["v12"], ["-C", "x"]]
    assert [run_sync(["git", *each], check=False).returncode for each in tails] == [1, 2, 3, 4, 4]


# Commands that really run


def test_a_real_stage_fits_into_a_simulated_pipeline(run, cuprum_world, tmp_path):
    cuprum_world.on("dump", script=Script().sleep(3600).out("ab" * 100_000))
    cuprum_world.pass_through(re.compile("tr|sh"))
    assert run(cmd("dump") | cmd("tr", "a", "A")).stdout == "Ab" * 100_000
    real = run(shell('echo "$A"; pwd >&2; false | true'), env={"A": "b"}, cwd=tmp_path, check=False)
    assert (real.stdout, real.stderr, real.returncode) == ("b\n", f"{tmp_path.resolve()}\n", 1)
    assert [each.argv[0] for each in cuprum_world.calls] == ["dump", "tr", "/bin/sh"]


def test_a_real_tree_is_stopped(cuprum_world):
    cuprum_world.pass_through()
    with cuprum.start(shell("sleep 30 & echo $!; wait")) as process:
        job = int(next(process.lines()))
    assert eventually(lambda: not alive(job))
    with pytest.raises(cuprum.TimeoutExpired):
        run_sync(["sleep", 30], timeout=0.05)


def test_what_cannot_really_run_is_refused(cuprum_world):
    cuprum_world.pass_through()
    with pytest.raises(cuprum.ProgramNotFound):
        run_sync(["no-such-program"])
    with pytest.raises(ValueError, match="pass_through cannot be used with via"):
        run_sync(["true"], via=Via.ssh("web1"))
    with pytest.raises(ValueError, match="pass_through cannot be used with as_file"):
        run_sync(["cat", cuprum.as_file("data")])


def test_faults_strike_real_programs_and_popens():
    faults = [Fault(0, "crash"), Fault(1, "fail_after"), Fault(2, "crash")]
    with simulate(subprocess=True, faults=faults) as world:
        world.pass_through("echo")
        world.on("job", script=Script().out("abcd"))
        results = [run_sync(["echo", "abc"], check=False) for _ in range(2)]
        assert subprocess.Popen(["job"], stdout=subprocess.PIPE).communicate()[0] == b"ab"
        assert run_sync(["job"]).ok
    assert [each.stdout for each in results] == ["ab", "abc\n"]
    assert [each.returncode for each in world.calls] == [-9, 1, -9, 0]
