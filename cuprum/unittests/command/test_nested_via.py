"""A Via that would start here is refused under another Via, which it seems to run inside."""

import os

import pytest

import cuprum
from cuprum import Via, cmd, scope
from cuprum.testing import Script, simulate
from cuprum.unittests.remote.sides import Sshd
from cuprum.unittests.support import WINDOWS

pytestmark = pytest.mark.skipif(WINDOWS, reason="via is not available on Windows")

WEB, SUDO = Via.ssh("web"), Via.sudo()
BOTH_WAYS_OUT = r"not through the `ssh .*` around it.* outer\.then\(inner\).* scope\(via=None\)"


@pytest.fixture(autouse=True)
def _stand_in_clients(tmp_path, monkeypatch):
    """Each leaves a file to say that it ran. None changes the user or connects anywhere."""
    (tmp_path / "bin").mkdir()
    for name in ("sudo", "docker", "ssh"):
        client = tmp_path / "bin" / name
        skip_options = 'while [ "$1" != -- ]; do shift || exit; done; shift; exec "$@"'
        client.write_text(f"#!/bin/sh\n: >{tmp_path}/ran\n" + skip_options * (name == "sudo"))
        client.chmod(0o755)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clients(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")


@pytest.mark.parametrize("inner", [SUDO, Via.container("app"), Via(["sudo", "-E", "--"])], ids=str)
def test_it_is_refused_on_a_command_a_run_and_a_scope(run, clients, inner):
    with scope(via=WEB):
        with pytest.raises(ValueError, match=BOTH_WAYS_OUT):
            run(cmd("true") | cmd("true", via=inner))
        with pytest.raises(ValueError, match=BOTH_WAYS_OUT):
            run(["true"], via=inner, dry_run=True)
        with pytest.raises(ValueError, match=BOTH_WAYS_OUT), scope(timeout=30), scope(via=inner):
            pass
    assert not os.path.exists("ran")


def test_under_a_runs_via_the_advice_is_to_move_that(run, clients):
    with pytest.raises(ValueError, match="move the run's via to the commands"):
        run(cmd("true", via=SUDO), via=WEB)
    assert not os.path.exists("ran")


def test_sessions_and_durable_runs_refuse_it_too(clients):
    with scope(via=WEB):
        with pytest.raises(ValueError, match=BOTH_WAYS_OUT):
            cuprum.submit(cmd("true", via=SUDO), "run")
        with pytest.raises(ValueError, match=BOTH_WAYS_OUT), cuprum.shell_session(via=SUDO) as sh:
            sh.run_sync("true")
    assert not os.path.exists("ran")


def test_both_ways_out_work(run, tmp_path, monkeypatch):
    (tmp_path / "sshd").mkdir()
    ssh, path = Sshd(tmp_path / "sshd").via(), f"{tmp_path}/bin:{os.environ['PATH']}"
    where = ["sh", "-c", "echo ${SSH_CONNECTION+remote}"]
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    with scope(via=ssh):
        there = ssh.then(Via(["env", f"PATH={path}"])).then(SUDO)
        assert run(cmd(*where, via=there)).stdout == "remote\n" and os.path.exists("ran")
        monkeypatch.setenv("PATH", path)
        with scope(via=None):
            assert run(cmd(*where, via=SUDO)).stdout == "\n"


def test_what_is_not_in_doubt_still_runs(run):
    with simulate() as world:
        world.on("true", script=Script())
        with scope(via=WEB):
            run(cmd("true", via=Via.ssh("db")) | cmd("true", via=None))
            run(cmd("true", via=SUDO), via=None)
        with scope(via=SUDO), scope(via=Via.sudo()):
            run(cmd("true", via=Via.sudo()) | cmd("true", via=WEB))
            run(cmd("true", via=SUDO.then(Via.container("app"))))
        run(cmd("true", via=WEB) | cmd("true", via=SUDO))
