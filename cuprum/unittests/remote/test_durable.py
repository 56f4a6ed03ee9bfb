"""A durable run whose command runs somewhere else."""

import json

import pytest

import cuprum
from cuprum import Outcome, Via, shell, submit
from cuprum.unittests.durable.support import first_line, gated
from cuprum.unittests.support import alive, eventually, kill_own


def test_it_carries_the_via_of_its_scope(ssh, tmp_path):
    with cuprum.scope(via=ssh):
        run = submit(
            gated(tmp_path / "go", "echo ${SSH_CONNECTION+remote}; exit 255"), tmp_path / "a"
        )
    pid = first_line(run)
    assert run.poll() is None
    (tmp_path / "go").touch()
    with pytest.raises(cuprum.CommandFailed, match=r" via .* exited with code 255") as caught:
        run.wait_sync()
    assert caught.value.stdout == f"{pid}\nremote\n"


def test_the_remote_tree_goes_with_a_stop_and_with_the_monitor(ssh, tmp_path):
    target = shell("echo $$; exec sleep 30", via=ssh)
    stopped, lost = submit(target, tmp_path / "a"), submit(target, tmp_path / "b")
    pids = first_line(stopped), first_line(lost)
    assert stopped.stop_sync().outcome is Outcome.STOPPED and not alive(pids[0])
    kill_own(json.loads((tmp_path / "b" / "run.json").read_text())["monitor_pid"])
    with pytest.raises(cuprum.RunLost):
        lost.wait_sync()
    eventually(lambda: not alive(pids[1]))


def test_remote_errors_come_from_the_wait(prefix, tmp_path):
    run = submit(["no-such-program"], tmp_path / "a", via=prefix)
    with pytest.raises(cuprum.ProgramNotFound):
        run.wait_sync()
    run = submit(["true"], tmp_path / "b", via=Via(["false"]), check=False)
    with pytest.raises(cuprum.ConnectionFailed):
        run.wait_sync()
