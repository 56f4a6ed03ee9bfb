"""Durable runs amid faults. The answer is the true result or a clear error, and no tree stays."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import cuprum
from cuprum import DEVNULL, Outcome, RunLost, RunNotFound, attach, shell, submit
from cuprum._durable import submit as submitting
from cuprum.unittests.durable.support import first_line, gated, monitor_pid
from cuprum.unittests.support import (
    ROOT,
    alive,
    bare_program,
    eventually,
    host_argv,
    kill_own,
    program,
    run_host,
    sizes,
    started,
)


@sizes("moments", 4, 60)
def test_a_submitter_that_is_killed_leaves_a_whole_run_or_nothing(place, tmp_path, moments):
    began = time.monotonic()
    submit(["true"], place).wait_sync()
    length = time.monotonic() - began
    code = """
        print(flush=True)
        submit(shell('wc -c >"$1"', sys.argv[2]), sys.argv[1], input=bytes(300_000))
    """
    for number in range(moments):
        argv = host_argv(code, tmp_path / f"run {number}", tmp_path / f"count {number}")
        with started(argv) as host:
            host.stdout.readline()
            time.sleep(1.5 * length * number / (moments - 1))
    submit(["true"], tmp_path / "later").wait_sync()
    for number in range(moments):
        count = tmp_path / f"count {number}"
        if count.exists() or (tmp_path / f"run {number}" / "run.json").exists():
            assert attach(tmp_path / f"run {number}").wait_sync().ok
            assert int(count.read_text()) == 300_000


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_monitor_whose_submitter_has_gone_needs_the_whole_submission(place, is_whole):
    settings = submitting.settings_for_monitor(submitting.Settings("submit", {"input": "all"}))
    data = submitting.packed(submitting.Submission(str(place), (shell("cat"),), settings, None))
    with submitting._start_monitor() as starter:
        starter.stdout.close()
        starter.stdin.write(data if is_whole else data[:-1])
        starter.stdin.close()
        starter.stderr.read()  # It ends when the monitor has answered or exited.
    assert attach(place).wait_sync().stdout == "all" if is_whole else not place.exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_monitor_is_reported_only_once_the_tree_is_gone(place, number):
    script = "trap '' TERM; setsid sleep 30 & echo $$ $!; sleep 30"
    run = submit(shell(script), place, grace=0.5)
    pids = first_line(run)
    os.kill(monitor_pid(place), number)
    with pytest.raises(RunLost, match="left no result") as caught:
        run.wait_sync()
    assert not any(map(alive, pids.split()))
    assert pickle.loads(pickle.dumps(caught.value)).directory == str(place)
    for call in (run.poll, run.stop_sync, attach(place).poll):
        with pytest.raises(RunLost):
            call()
    assert run.read() == f"{pids}\n".encode()
    with pytest.raises(cuprum.RunExists):
        submit(["true"], place)


def test_a_full_disk_stops_the_run_and_the_result_says_so(tmp_path):
    # The small file system exists only in a mount namespace of the test's own.
    mount = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or not cuprum.run_sync([*prefix, "true"], check=False).ok:
        pytest.skip("needs unshare, and the right to mount a tmpfs in a new namespace")
    argv = [*prefix, *program("durable/fill_the_disk", tmp_path)]
    printed = cuprum.run_sync(argv, timeout=100).stdout
    assert printed == "ENOSPC stdout.log\nFAILED True True\nFalse\nENOSPC []\nFalse\n"


def test_of_processes_that_submit_wait_and_stop_at_once_one_starts_it(place, tmp_path):
    with ExitStack() as stack:
        argv = program("durable/submit_or_stop", place, tmp_path / "pids")
        hosts = [stack.enter_context(started(argv, stdin=subprocess.PIPE)) for _ in range(3)]
        for host in hosts:
            host.stdout.readline()
        for host in hosts:
            host.stdin.close()
        answers = sorted(host.stdout.read() for host in hosts)
    (pid,) = (tmp_path / "pids").read_text().split()
    assert answers == [f"{role} STOPPED {pid}\n" for role in (0, 0, 1)] and not alive(pid)


def test_attach_waits_for_a_claim_that_is_under_way(place):
    submit(["true"], place).wait_sync()
    header = (place / "run.json").read_text()
    (place / "run.json").write_text("")
    with ThreadPoolExecutor(1) as pool:
        attaching = pool.submit(attach, place)
        time.sleep(0.05)
        (place / "run.json").write_text(header)
        assert attaching.result().poll().ok


def test_a_moved_run_goes_on_and_a_copy_of_a_live_one_is_lost(place, tmp_path):
    run = submit(gated(tmp_path / "go"), place)
    pid = first_line(run)
    copy = attach(shutil.copytree(place, tmp_path / "copy"))
    for call in (copy.poll, copy.stop_sync):
        with pytest.raises(RunLost, match="is a copy"):
            call()
    assert copy.read() == run.read()
    moved = place.rename(tmp_path / "moved")
    with pytest.raises(RunNotFound, match="no such directory"):
        run.poll()
    submit(["true"], place).wait_sync()
    for call in (run.poll, run.read, run.stop_sync):
        with pytest.raises(RunNotFound, match="but another"):
            call()
    (tmp_path / "go").touch()
    assert attach(moved).wait_sync().stdout == f"{pid}\ndone\n"
    assert attach(shutil.copytree(moved, tmp_path / "archive")).poll() == attach(moved).poll()


@pytest.mark.parametrize("delete", [shutil.rmtree, lambda place: (place / "run.json").unlink()])
def test_a_run_that_nobody_could_find_again_is_stopped(place, tmp_path, delete):
    run = submit(gated(tmp_path / "never"), place)
    pid, monitor = first_line(run), monitor_pid(place)
    delete(place)
    with pytest.raises(RunNotFound, match="holds no run"):
        run.wait_sync()
    eventually(lambda: not alive(pid) and not alive(monitor))
    assert not (place / "result.json").exists()


def test_a_live_run_that_loses_its_other_files_goes_on(place, tmp_path):
    run = submit(gated(tmp_path / "go"), place)
    first_line(run)
    for name in ("stdout.log", "result.tmp"):
        (place / name).unlink()
    with pytest.raises(RunLost, match=r"has lost its stdout\.log"):
        run.read()
    assert run.poll() is None
    (tmp_path / "go").touch()
    with pytest.raises(RunLost, match=r"has ended \(succeeded\), but its stdout.log has since"):
        run.wait_sync()


def test_it_keeps_its_promises_when_cuprum_is_removed(place, tmp_path):
    venv = tmp_path / "venv"
    ignored = shutil.ignore_patterns("unittests")
    shutil.copytree(ROOT / "cuprum", venv / "lib" / "cuprum", ignore=ignored)
    (venv / "python").symlink_to(sys.executable)
    second_attempt = "for n in $(seq 12); do sleep 30 & done; wait"
    target = gated(tmp_path / "go", f'echo "$S"; mkdir "$1.tried" && exit 1; {second_attempt}')
    submitter = bare_program("durable/submit_from_a_copy", venv / "lib", place, tmp_path / "other")
    argv = [venv / "python", *submitter.argv[1:], *target.argv]
    cuprum.run_sync(argv, cwd=tmp_path)
    shutil.rmtree(venv)
    (tmp_path / "go").touch()
    with pytest.raises(cuprum.LimitExceeded) as caught:
        attach(place).wait_sync()
    result = caught.value.result
    assert result.stdout.endswith("\n***\n") and result.earlier[0].returncode == 1
    assert not any(alive(each.pid) for each in result.tree)
    pid = first_line(other := attach(tmp_path / "other"))
    kill_own(monitor_pid(tmp_path / "other"))
    with pytest.raises(RunLost):
        other.wait_sync()
    assert not alive(pid)


@pytest.mark.parametrize(
    ("options", "output"),
    [({}, "***\n"), ({"encoding": "koi8-r", "stdout": DEVNULL, "stderr": DEVNULL}, "")],
)
def test_the_monitor_imports_nothing_once_it_has_answered(place, options, output):
    """Python's own library goes too when a conda environment is removed."""
    options = options | {"retry": cuprum.Retry(2, 0), "idle_timeout": 1}
    settings = submitting.settings_for_monitor(submitting.Settings("submit", options))
    env = {"S": cuprum.Secret("hunter22"), "ESCAPED": r"hu\u006eter22"}
    target = shell("sleep .1; printenv ESCAPED; exec sleep 30", env=env)
    data = submitting.packed(submitting.Submission(str(place), (target,), settings, None))
    cuprum.run_sync(program("durable/monitor_that_loses_modules"), input=data)
    with pytest.raises(cuprum.TimeoutExpired, match="attempt 2") as caught:
        attach(place).wait_sync()
    assert caught.value.stdout == output


def test_a_run_that_waits_for_a_fifo_can_be_stopped(place, tmp_path):
    os.mkfifo(tmp_path / "fifo")

    def attached():
        with suppress(RunNotFound):
            return attach(place)

    with ThreadPoolExecutor(1) as pool:
        submitted = pool.submit(submit, ["cat"], place, stdin=tmp_path / "fifo", timeout=50)
        assert eventually(attached).stop_sync().outcome is Outcome.STOPPED
        assert submitted.result().poll().stages[0].pid is None


def test_importing_cuprum_does_not_import_this():
    code = "print(any('_durable' in name for name in sys.modules))"
    argv = [sys.executable, "-c", f"import sys, cuprum; {code}"]
    assert (cuprum.run_sync(argv).stdout, run_host(f"submit; {code}")) == ("False\n", ["True"])


def test_a_log_that_is_shortened_before_it_is_read_is_an_error(tmp_path):
    result = cuprum.submit(["seq", 400_000], tmp_path / "run").wait_sync(60)
    (tmp_path / "run" / "stdout.log").write_bytes(b"")
    with pytest.raises(cuprum.RunLost, match="shortened"):
        _ = result.stdout
