"""The promises through real sudo and podman. ``tox -e clients`` runs these, as root."""

import os
import shutil
import subprocess

import pytest

from cuprum import (
    PIPE,
    CommandFailed,
    ConnectionFailed,
    ProgramNotFound,
    Via,
    cmd,
    run_sync,
    scope,
    shell,
    start,
)
from cuprum.unittests.remote.sides import need, own_processes
from cuprum.unittests.remote.test_running import AWKWARD
from cuprum.unittests.remote.test_stopping import COMMIT, PATIENT, TREE
from cuprum.unittests.support import eventually

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    """Static BusyBox with no network, and with storage of its own."""
    folder = tmp_path_factory.mktemp("podman")
    for name in ("bin", "tmp"):
        (folder / "root" / name).mkdir(parents=True)
    shutil.copy(need("busybox"), folder / "root/bin")
    for tool in subprocess.check_output(["busybox", "--list"], text=True).split():
        if tool != "busybox":
            (folder / "root/bin" / tool).symlink_to("busybox")
    podman = [need("podman"), "--runtime=runc", "--storage-driver=vfs", "--cgroup-manager=cgroupfs"]
    podman += [f"--root={folder}/storage"]
    (engine := folder / "podman").write_text(f'#!/bin/sh\nexec {" ".join(podman)} "$@"\n')
    engine.chmod(0o755)
    name = f"cuprum-test-{os.getpid()}"
    limits = ["--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"]
    create = ["run", "--rm", "-d", f"--name={name}", "--network=none", *limits, "--rootfs"]
    subprocess.run([engine, *create, folder / "root", "sleep", "120"], check=True)
    yield Via.container(name, engine=str(engine))
    subprocess.run([engine, "rm", "-f", "-t0", name], check=True)


@pytest.fixture(params=["sudo", "podman"])
def client(request):
    """Has the test's runs go there, in an empty folder, and gives the client's name."""
    need(request.param)
    via = Via.sudo("nobody") if request.param == "sudo" else request.getfixturevalue("container")
    folder = run_sync(["mktemp", "-d"], via=via, cwd="/").stdout.strip()
    with scope(via=via, cwd=folder):
        yield request.param
    run_sync(["rm", "-r", folder], via=via, cwd="/")


def living():
    """Those of ``pids`` that are neither gone nor zombies."""
    script = "for pid in $(cat pids); do grep -sv ') Z' /proc/$pid/stat; done; :"
    return run_sync(shell(script)).stdout


def test_arguments_input_and_status_arrive(client):
    data = os.urandom(3_000_001)
    result = run_sync(
        shell(r'printf "%s\0" "$@" >&2; cat; exit 255', *AWKWARD), input=data, check=False
    )
    assert (result.stdout_bytes, result.returncode) == (data, 255)
    assert result.stderr_bytes.split(b"\0")[:-1] == AWKWARD
    with pytest.raises(ProgramNotFound):
        run_sync(["cuprum-no-such-program"])


def test_a_stop_ends_the_whole_tree(client):
    with start(shell(TREE), **PATIENT) as process:
        process.ready_sync(line="up", timeout=30)
        assert living()
        result = process.stop_sync()
    assert (result.stdout, result.search_failed, living()) == ("up\nbye\n", False, "")


def test_a_failed_producer_commits_nothing(client):
    producer = shell("echo half; sleep 2; exit 1", via=None, cwd="/")
    with pytest.raises(CommandFailed):
        run_sync(producer | shell(COMMIT), **PATIENT)
    assert (run_sync(cmd("ls")).stdout.split(), living()) == (["part", "pids"], "")


def test_a_killed_client_leaves_nothing_and_commits_nothing(client):
    with start(shell(f"echo up; {COMMIT}"), stdin=PIPE, **PATIENT) as process:
        process.ready_sync(line="up", timeout=30)
        eventually(lambda: run_sync(["test", "-e", "part"], check=False).ok)
        own_processes(client)[0].kill()
        with pytest.raises(ConnectionFailed):
            process.wait_sync()
    eventually(lambda: not living())
    assert run_sync(cmd("ls")).stdout.split() == ["part", "pids"]
