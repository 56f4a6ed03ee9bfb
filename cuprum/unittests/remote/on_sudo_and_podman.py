"""The promises through real sudo and podman, from here and behind a real sshd.

``tox -e clients`` runs these, as root.
"""

import os
import pickle
import shutil
import subprocess
import time
from contextlib import contextmanager, nullcontext, suppress

import psutil
import pytest

from cuprum import (
    PIPE,
    CommandFailed,
    ConnectionFailed,
    ProgramNotFound,
    Secret,
    TimeoutExpired,
    Via,
    cmd,
    run_sync,
    scope,
    shell,
    start,
)
from cuprum.unittests.remote.sides import need, own_processes
from cuprum.unittests.remote.test_running import AWKWARD
from cuprum.unittests.remote.test_stopping import COMMIT, PATIENT, TREE, frozen
from cuprum.unittests.support import eventually, host_argv, started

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
    subprocess.run([engine, *create, folder / "root", "sleep", "300"], check=True)
    yield Via.container(name, engine=str(engine))
    subprocess.run([engine, "rm", "-f", "-t0", name], check=True)


@pytest.fixture(params=["new", "kept", "behind ssh", "kept behind ssh"])
def route(request):
    return request.param


@pytest.fixture(params=["sudo", "podman"])
def via(request, route):
    """Has the test's runs go there, in an empty folder."""
    need(request.param)
    via = Via.sudo("nobody") if request.param == "sudo" else request.getfixturevalue("container")
    if "ssh" in route:
        via = request.getfixturevalue("ssh").then(via)
    with via.connect() if "kept" in route else nullcontext(via) as via:
        folder = run_sync(["mktemp", "-d"], via=via, cwd="/").stdout.strip()
        with scope(via=via, cwd=folder):
            yield via
        run_sync(["rm", "-r", folder], via=via, cwd="/")


@pytest.fixture
def client(request, via):
    """The name of the innermost client's process."""
    return request.node.callspec.params["via"]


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


@contextmanager
def half_fed(**options):
    """A consumer that has had half its input."""
    with start(shell(f"echo up; {COMMIT}"), stdin=PIPE, grace=0.3, drain=2, **options) as process:
        process.send_sync("half\n")
        process.ready_sync(line="up", timeout=30)
        time.sleep(0.2)
        yield process


def assert_stopped_with_nothing_committed():
    eventually(lambda: not living())
    assert run_sync(cmd("ls")).stdout.split() == ["part", "pids"]


@pytest.mark.parametrize("victim", ["first client", "last client"])
def test_a_killed_client_leaves_nothing_and_commits_nothing(client, route, victim):
    with half_fed() as process:
        for each in own_processes("ssh" if "ssh" in route and victim == "first client" else client):
            each.kill()
        # sudo is not in the way of the streams, so the run can go on without it.
        with suppress(ConnectionFailed):
            process.stop_sync()
    assert_stopped_with_nothing_committed()


def test_so_does_a_killed_remote_shell(client):
    with half_fed() as process:
        run_sync(shell("kill -KILL $(cut -d' ' -f4 /proc/$(cat pids)/stat)"))
        with suppress(ConnectionFailed):
            assert not process.stop_sync().ok
    assert_stopped_with_nothing_committed()


def test_so_does_a_frozen_connection(client, route):
    carrier = "sshd" if "ssh" in route else client
    if carrier == "sudo":
        pytest.skip("sudo is not in the way of the streams")
    with half_fed(timeout=3) as process, frozen(own_processes(carrier)):
        with pytest.raises(TimeoutExpired, match="did not confirm"):
            process.wait_sync()
    assert_stopped_with_nothing_committed()


def test_so_does_the_interpreters_death(via, route):
    code = f"""
        import pickle, time
        via = pickle.loads(bytes.fromhex(sys.argv[1]))
        via = via.connect().__enter__() if {"kept" in route} else via
        with start(shell({COMMIT!r}), via=via, cwd=sys.argv[2], stdin=PIPE, grace=0.2) as process:
            process.send_sync("half")
            time.sleep(40)
    """
    with started(host_argv(code, pickle.dumps(via).hex(), run_sync(["pwd"]).stdout.strip())):
        eventually(lambda: run_sync(["test", "-s", "part"], check=False).ok)
    assert_stopped_with_nothing_committed()


def test_a_file_is_written_and_a_secret_shows_in_no_process_list(via):
    run_sync(via.write_file("file", mode=0o640), input="new")
    assert run_sync(shell("cat file; stat -c %a file; ls -A")).stdout == "new640\nfile\n"
    value = os.urandom(8).hex()
    with start(shell('echo "$KEY"; read _', env={"KEY": Secret(value)}), stdin=PIPE) as process:
        process.ready_sync(line=value, timeout=30)
        assert not any(value in " ".join(p.cmdline()) for p in psutil.Process().children(True))


def test_sudo_may_start_a_login_shell(sshd):
    need("sudo")
    for via in (Via.sudo("root", "-i"), sshd.via().then(Via.sudo("root", "-i"))):
        assert run_sync(cmd("printf", "%s", "$a 'b'"), via=via, timeout=60).stdout == "$a 'b'"
