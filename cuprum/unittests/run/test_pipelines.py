import signal
import time

import pytest

import cuprum
from cuprum import STDOUT, CommandFailed, Outcome, ProgramNotFound, TimeoutExpired, cmd, shell
from cuprum._system.posix.spawn import Spawn
from cuprum.unittests.support import SOON, alive, eventually, in_time

COMMIT = shell("trap '' TERM; cat >/dev/null && echo committed")


def test_stages_are_joined(every_run):
    result = every_run(cmd("cat") | cmd("sort") | cmd("tr", "a-z", "A-Z"), input="b\na\n")
    assert (result.stdout, [stage.returncode for stage in result.stages]) == ("A\nB\n", [0, 0, 0])


def test_a_failure_ends_the_others_at_once(every_run):
    with in_time(), pytest.raises(CommandFailed, match="stage 1 of 2") as caught:
        every_run(shell("sleep .05; false") | cmd("sleep", 30))
    result = caught.value.result
    assert (result.failed_stage, result.returncode) == (0, 1)
    assert [stage.terminated for stage in result.stages] == [False, True]


def test_without_fail_fast_the_others_finish(run):
    result = run(shell("echo a; exit 4") | shell("cat; echo b"), fail_fast=False, check=False)
    assert (result.stdout, result.failed_stage, result.returncode) == ("a\nb\n", 0, 4)


def test_a_producer_that_its_consumer_leaves_has_not_failed(every_run):
    result = every_run(cmd("yes") | shell("cat; exit") | cmd("head", "-1"), timeout=30)
    assert result.stdout == "y\n"
    assert [stage.returncode for stage in result.stages] == [-signal.SIGPIPE, 141, 0]


def test_the_last_stage_dying_of_sigpipe_has_failed(run):
    assert run(shell("kill -PIPE $$"), check=False).outcome is Outcome.FAILED


def test_a_missing_second_stage_starts_nothing(run):
    with pytest.raises(ProgramNotFound, match="stage 2 of 2") as caught:
        run(cmd("sleep", 30) | cmd("no-such-program"))
    result = caught.value.result
    assert (result.outcome, result.failed_stage) == (Outcome.SPAWN_FAILED, 1)
    assert result.stages[0].pid is None


def test_a_second_stage_that_fails_in_exec_takes_the_first_with_it(every_run, tmp_path):
    (garbage := tmp_path / "garbage").write_bytes(b"\0not a program")
    garbage.chmod(0o755)
    with in_time(), pytest.raises(cuprum.ProgramNotExecutable, match="stage 2 of 2") as caught:
        every_run(cmd("sleep", 30) | cmd(garbage))
    first = caught.value.result.stages[0]
    assert first.terminated and not alive(first.pid)


@pytest.mark.parametrize(
    ("ending", "error"),
    [("exit 1", CommandFailed), ("trap 'exit 0' TERM; sleep 30 & wait", TimeoutExpired)],
)
def test_a_consumer_never_sees_the_end_of_half_its_input(every_run, ending, error):
    with pytest.raises(error) as caught:
        every_run(shell(f"echo half; sleep .2; {ending}") | COMMIT, timeout=2 * SOON, grace=0.2)
    assert caught.value.stdout == ""
    assert caught.value.result.stages[1].killed


def test_nor_when_an_input_iterator_raises(run, seen):
    def half():
        yield b"x" * 3_000_000  # More than we read ahead, so the consumer is at work by now.
        raise LookupError("source broke")

    with pytest.raises(LookupError, match="source broke"):
        run(COMMIT, input=half(), grace=0.2, fail_fast=False)
    result = seen[-1].result
    assert (result.outcome, result.stdout, result.stages[0].killed) == (Outcome.FAILED, "", True)


def test_stderr_is_kept_by_stage(run):
    result = run(shell("sleep .05; echo one >&2") | shell("echo two >&2; cat"))
    assert [stage.stderr for stage in result.stages] == ["one\n", "two\n"]
    assert (result.stderr, result.stderr_bytes) == ("one\ntwo\n", b"one\ntwo\n")


def test_merged_stderr_does_not_enter_the_pipeline(run):
    result = run(shell("echo note >&2; echo data") | cmd("tr", "a-z", "A-Z"), stderr=STDOUT)
    assert result.stdout == "note\nDATA\n"


def test_ok_codes_are_per_stage(run):
    assert (
        run(cmd("grep", "x", ok_codes=(0, 1)) | cmd("wc", "-l"), input="y\n").stdout.strip() == "0"
    )
    assert not run(cmd("true", ok_codes=[1]), check=False).ok


def test_a_stage_that_is_spawned_after_the_run_gave_up_is_killed(monkeypatch):
    start, starts = Spawn.start, []

    def slow_start(*args):
        starts.append(start(*args))
        time.sleep(3 * SOON)

    monkeypatch.setattr(Spawn, "start", slow_start)
    with in_time(), pytest.raises(TimeoutExpired) as caught:
        cuprum.run_sync(cmd("sleep", 30) | cmd("cat"), timeout=SOON, grace=0.05, drain=0.05)
    first, second = caught.value.result.stages
    eventually(lambda: not alive(first.pid))
    assert (len(starts), first.killed, second.pid) == (1, True, None)
