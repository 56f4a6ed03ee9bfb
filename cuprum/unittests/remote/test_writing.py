"""``Via.write_file``: whole or not at all, and no temporary file."""

import os
import signal
import subprocess

import pytest

from cuprum import PIPE, CommandFailed, ConnectionFailed, Via, run_sync, shell, start
from cuprum.unittests.remote.sides import own_processes
from cuprum.unittests.remote.test_stopping import PATIENT
from cuprum.unittests.support import eventually, in_time, linux_only

pytestmark = linux_only


@pytest.fixture
def old(tmp_path):
    (file := tmp_path / "-a 'b'\n$(c) é").write_text("old")
    file.chmod(0o604)
    return file


def state(file):
    assert os.listdir(file.parent) == [file.name]
    return file.read_bytes(), file.stat().st_mode & 0o7777


def test_it_replaces_the_file_and_keeps_its_mode_unless_given_one(via, old):
    data = os.urandom(1_000_003)
    run_sync(via.write_file(old.name), input=data, cwd=old.parent)
    assert state(old) == (data, 0o604)
    run_sync(via.write_file(old, mode=0), input="")
    old.chmod(old.stat().st_mode | 0o400)
    assert state(old) == (b"", 0o400)


def test_a_new_file_follows_the_umask_and_a_tilde_is_the_home(tmp_path):
    run_sync(Via(["env", f"HOME={tmp_path}"]).write_file("~/new"), input="new", umask=0o027)
    assert state(tmp_path / "new") == (b"new", 0o640)


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root")
def test_a_link_and_an_owner_stay(prefix, old):
    os.chown(old, 1234, 5678)
    (link := old.with_name("link")).symlink_to(old.name)
    run_sync(prefix.write_file(link), input="new")
    assert link.is_symlink() and old.read_text() == "new"
    assert (old.stat().st_uid, old.stat().st_gid) == (1234, 5678)


def test_a_failed_producer_leaves_the_old_file(via, old):
    with pytest.raises(CommandFailed, match="stage 1"):
        half = shell("echo half; until test -s $(echo .cuprum-*/new); do sleep 0.02; done; exit 1")
        run_sync(half | via.write_file(old), cwd=old.parent, grace=20, drain=10)
    assert state(old) == (b"old", 0o604)


@pytest.mark.parametrize("how", [{"stop_signal": signal.SIGINT}, {"stop_target": "stages"}])
def test_so_does_any_kind_of_stop(prefix, old, how):
    with start(prefix.write_file(old), stdin=PIPE, grace=40, drain=10, **how) as process:
        process.send_sync("half")
        eventually(lambda: any(file.read_text() for file in old.parent.glob(".cuprum-*/new")))
        with in_time():
            process.stop_sync()
    assert state(old) == (b"old", 0o604)


def test_so_does_a_dropped_connection(ssh, old):
    with ssh.connect() as web, start(web.write_file(old), stdin=PIPE, **PATIENT) as process:
        process.send_sync("half")
        eventually(lambda: any(file.read_text() for file in old.parent.glob(".cuprum-*/new")))
        own_processes("ssh")[0].kill()
        with pytest.raises(ConnectionFailed):
            process.wait_sync()
    eventually(lambda: len(os.listdir(old.parent)) == 1)
    assert state(old) == (b"old", 0o604)


def test_so_does_a_write_that_fails(old):
    small = Via(["sh", "-c", 'ulimit -f 8; exec "$@"', "sh"])
    with pytest.raises(CommandFailed):
        run_sync(small.write_file(old), input=b"x" * 100_000)
    assert state(old) == (b"old", 0o604)


def test_what_is_no_file_is_refused(prefix, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path, tmp_path / "fifo"):
        with pytest.raises(CommandFailed, match=r"^`cat > .*\n.*is not a regular file"):
            run_sync(prefix.write_file(path), input="new")
    with pytest.raises(CommandFailed, match="No such file or directory"):
        run_sync(prefix.write_file(tmp_path / "missing/file"), input="new")
    with pytest.raises(ValueError, match="must name a file"):
        prefix.write_file("folder/")
    for mode in ("640", -1, 0o10000, True):
        with pytest.raises(ValueError, match="mode must be"):
            prefix.write_file("file", mode=mode)
    assert os.listdir(tmp_path) == ["fifo"]


def test_its_trace_can_be_pasted(ssh, old, capsys):
    run_sync(ssh.then(Via(["env"])).write_file(old, mode=0o640), input="", dry_run=True)
    line = capsys.readouterr().err.removeprefix("+ ")
    assert state(old) == (b"old", 0o604) and "BatchMode" not in line
    subprocess.run(["bash", "-c", line], input=b"new", check=True)
    assert state(old) == (b"new", 0o640)
