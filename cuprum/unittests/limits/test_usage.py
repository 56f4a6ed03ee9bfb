"""What a result says that its run used."""

import os
import shutil
import subprocess
import sys

import pytest

import cuprum
from cuprum import Limits, Usage, run_sync, shell
from cuprum._system.posix.system import PosixSystem
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.limits.helpers import MB, timed_out, with_proc
from cuprum.unittests.support import python

BUSY = "import time\nheld = b'x' * 40_000_000\nwhile time.process_time() < 0.15: pass\n"
STUCK = shell('"$@"; true', sys.executable, "-S", "-c", BUSY + "print(flush=True); time.sleep(30)")


def test_each_stage_has_its_own_and_the_run_their_sum(every_run):
    result = every_run(python(BUSY) | cuprum.cmd("cat"))
    busy, idle = (stage.usage.cpu_time for stage in result.stages)
    assert idle < 0.15 <= busy and result.usage.cpu_time == pytest.approx(busy + idle)


def test_a_plain_run_is_never_looked_at(monkeypatch):
    asked = []
    monkeypatch.setattr(PosixSystem, "search", lambda _, queries: asked.extend(queries))
    assert run_sync(["sleep", 0.05]).usage.cpu_time > 0
    assert run_sync(["sleep", 0.05], timeout=30).ok and not asked


@with_proc
def test_a_timeout_counts_a_descendant_that_was_killed_with_its_parent(run):
    def is_whole(result):
        return result.stdout and (result.usage.cpu_time or 0) >= 0.13

    usage = timed_out(run, STUCK, is_whole).result.usage
    assert 0.13 <= usage.cpu_time < 1 and 40 * MB < usage.peak_memory < 60 * MB


def test_what_was_stopped_unseen_is_not_known():
    with cuprum.start(shell("sleep 30 & echo up; wait")) as process:
        process.ready_sync(line="up", timeout=30)
    assert process.stop_sync().usage == Usage(None, None)
    assert run_sync(shell("sleep 30 & true"), drain=0, leftovers="group").usage == Usage(None, None)


def test_what_never_started_has_none():
    with pytest.raises(cuprum.ProgramNotFound) as caught:
        run_sync(["no-such-program"])
    assert caught.value.result.usage == caught.value.result.stages[0].usage == Usage(None, None)


def test_the_hosts_memory_is_not_taken_for_the_childs():
    code = """
        hog = [sys.executable, "-S", "-c", "held = b'x' * 70_000_000"]
        print(round(run_sync(hog).usage.peak_memory / 80e6))
        held = b"x" * 120_000_000
        print(run_sync(hog).usage.peak_memory, run_sync(["true"]).usage.peak_memory)
        print(run_sync(["sleep", 0.05], limits=Limits(memory=50_000_000)).ok)
    """
    assert in_host(code) == ["1", "None", "None", "True"]


@with_proc
def test_a_burst_after_the_last_sample_is_not_reported_as_a_low_peak():
    burst = "import os, time; time.sleep(0.3); held = b'x' * 6_000_000 * 2; os._exit(0)"
    peak = run_sync(python(burst), limits=Limits()).usage.peak_memory
    assert peak is None or peak > 20 * MB


@with_proc
@pytest.mark.skipif(not os.path.exists("/usr/bin/time"), reason="needs GNU time")
@pytest.mark.parametrize("program", ["gcc", "sort"])
def test_usage_agrees_with_gnu_time_on_the_same_run(program, tmp_path):
    """The host is larger than the program, so the peak has to come from samples."""
    if shutil.which(program) is None:
        pytest.skip(f"needs {program}")
    if program == "gcc":
        function = "int f{0}(int x) {{ while (x % {0}) x = x * x + {0}; return x; }}\n"
        (tmp_path / "input").write_text("".join(map(function.format, range(2, 200))))
        argv = ["gcc", "-O2", "-S", "-xc", "input", "-o", os.devnull]
    else:
        (tmp_path / "input").write_bytes(subprocess.check_output(["seq", "600000"]))
        argv = ["sort", "-n", "input", "-o", os.devnull]
    held = b"x" * (120 * MB)
    for _ in range(5):  # A busy machine can keep the samples from coming.
        result = run_sync(["/usr/bin/time", "-f%U %S %M", *argv], cwd=tmp_path, limits=Limits())
        user, system, kilobytes = map(float, result.stderr.split())
        if result.usage.peak_memory == pytest.approx(kilobytes * 1024, rel=0.1):
            break
    assert result.usage.peak_memory == pytest.approx(kilobytes * 1024, rel=0.1)
    assert result.usage.cpu_time == pytest.approx(user + system, rel=0.1, abs=0.03)
    assert result.usage.peak_memory < len(held)
