"""Composition together with limits, batches, scopes and masking."""

import sys
import time

import pytest

import cuprum
from cuprum import Secret, as_file, cmd, run_many_sync, run_sync, scope, shell, transform
from cuprum._core.usage import Counters, Ledger, Reading, Spent

SECRET = Secret("hunter2hunter2")


def test_a_stage_that_was_sampled_before_it_was_recorded_counts_once():
    ledger = Ledger()
    ledger.add([Reading(7, 1, 0, "a", None, False, Counters(cpu=10))], 1)
    ledger.add([Reading(7, 1, 0, "a", 1, True, Counters(cpu=300))], 1)
    ledger.exits[1] = Spent(310, 0)
    assert ledger.use().cpu_time == 310


def test_a_callback_that_raises_again_does_not_hide_what_ended_the_batch():
    seen = []

    def must_pass(index, result):
        seen.append(index)
        raise RuntimeError(result.outcome.name)

    targets = [["sleep", 30], ["sleep", 30], ["false"]]
    with pytest.raises(RuntimeError, match="FAILED"):
        run_many_sync(targets, limit=3, on_result=must_pass)
    assert seen == [2, 0, 1]


def test_a_later_attempt_waits_for_descriptors_too(tmp_path):
    program = """
import resource
from cuprum import *
resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
jobs = [shell('test -e "$1" || { : > "$1"; exit 1; }; sleep 0.5', n) for n in range(45)]
run_many_sync(jobs, limit=45, retry=Retry(2, backoff=0.5))
"""
    assert run_sync([sys.executable, "-c", program], cwd=tmp_path, timeout=50).ok


def test_a_scope_masks_what_the_standard_functions_pass_on(capfd, tmp_path):
    from cuprum import subprocess

    with scope(mask_output=True, env={"T": SECRET}), open(tmp_path / "log", "w") as log:
        subprocess.run("echo $T; echo $T >&2", shell=True, stderr=log)
    assert (capfd.readouterr().out, (tmp_path / "log").read_text()) == ("***\n", "***\n")


def test_a_line_that_was_cut_inside_a_secret_is_masked():
    lines = []
    command = shell("printf 'token hunter2hunte'; sleep 30", env={"T": SECRET})
    with cuprum.start(command, mask_output=True, on_line=lines.append) as process:
        process.expect_sync("hunte", timeout=30)
    assert lines == ["token ***"]


@pytest.mark.parametrize("errors", ["replace", "ignore", "strict"])
def test_a_binary_secret_reaches_its_file_exactly(errors):
    key = b"\xff\xfekey"
    assert run_sync(cmd("cat", as_file(Secret(key))), errors=errors).stdout_bytes == key


def test_what_a_transform_writes_is_progress(tmp_path):
    def slowly(_):
        for _ in range(30):
            time.sleep(0.05)
            yield "x"

    run_sync(transform(slowly), stdout=tmp_path / "out", idle_timeout=1)
    assert (tmp_path / "out").read_text() == "x" * 30
