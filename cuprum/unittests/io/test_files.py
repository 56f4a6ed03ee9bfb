"""Files that are replaced, files that Python has begun to read, and FIFOs."""

import asyncio
import codecs
import errno
import os
import resource
import select
import stat
import struct
import tempfile
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import cuprum
import cuprum.events
from cuprum import File, TimeoutExpired, run_sync
from cuprum._engine import files
from cuprum._engine.plan import FilePlan
from cuprum._host import files as host_files
from cuprum._host import native
from cuprum.unittests.support import eventually_async, linux_only

pytestmark = pytest.mark.permissions

root_only = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
OWNER, GROUP = 12345, 23456


def replace(path):
    run_sync(["echo", "new"], stdout=File(path, atomic=True))
    assert path.read_text() == "new\n"
    status = path.stat()
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


@pytest.fixture
def theirs(tmp_path):
    (path := tmp_path / "theirs").write_text("old")
    os.chown(path, OWNER, GROUP)
    path.chmod(0o6750)
    return path


@root_only
def test_an_atomic_file_keeps_its_owner_group_and_mode(theirs, tmp_path):
    (link := tmp_path / "link").symlink_to(theirs)
    assert replace(link) == (OWNER, GROUP, 0o6750)


@root_only
@pytest.mark.parametrize("in_group", [True, False])
def test_a_set_id_bit_does_not_pass_to_another_owner(theirs, monkeypatch, in_group):
    def as_an_ordinary_user(descriptor, owner, group, real=os.fchown):
        if owner != -1 or not in_group:
            raise PermissionError(errno.EPERM, "Operation not permitted")
        real(descriptor, owner, group)

    monkeypatch.setattr(os, "fchown", as_an_ordinary_user)
    assert replace(theirs) == ((0, GROUP, 0o2750) if in_group else (0, os.getegid(), 0o750))


@linux_only
def test_an_atomic_file_keeps_its_access_control_list(tmp_path):
    # The owner and one named user may write. The group may not, though the mode reads 660.
    entries = [(1, 6, -1), (2, 6, OWNER), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (path := tmp_path / "shared").write_text("old")
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("this file system has no access control lists")
    assert replace(path)[2] == 0o660
    assert os.getxattr(path, "system.posix_acl_access") == acl


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "table").write_bytes(b"header\r\nbody\r\n")
    return path


@contextmanager
def piped(mode, **options):
    read_end, write_end = os.pipe()
    os.write(write_end, b"header\r\nbody\r\n")
    os.close(write_end)
    with open(read_end, mode, **options) as file:
        yield file


@contextmanager
def temporary(path):
    with tempfile.NamedTemporaryFile("w+") as file:
        file.write(path.read_text())
        file.seek(0)
        yield file


def decoded(path):
    return codecs.getreader("utf-8")(path.open("rb"))


@pytest.mark.parametrize(
    "opened", [open, temporary, decoded, lambda _: piped("r"), lambda _: piped("rb")]
)
def test_stdin_that_cannot_be_put_back_is_refused_and_loses_nothing(run, table, opened):
    with opened(table) as file:
        next(iter(file))
        with pytest.raises(ValueError, match=r"stdin .* read ahead.* as input"):
            run(["cat"], stdin=file)
        assert run(["cat"], input=file).stdout.split() == ["body"]


@pytest.mark.parametrize(
    ("opened", "skip"),
    [
        (lambda path: path.open("rb"), next),
        (open, lambda file: file.readline()),
        (lambda _: piped("rb", buffering=0), next),
        (lambda _: piped("rb", buffering=8), next),  # Its buffer is used up.
    ],
)
def test_stdin_goes_on_from_where_the_caller_is(table, opened, skip):
    with opened(table) as file:
        skip(file)
        assert run_sync(["cat"], stdin=file).stdout == "body\r\n"


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_a_pipe_that_nobody_has_read_is_passed_whole_and_stays_usable(mode):
    with piped(mode) as file:
        assert run_sync(["dd", "bs=1", "count=8"], stdin=file).stdout == "header\r\n"
        assert file.readline().strip() in ("body", b"body")


def test_a_terminal_that_has_answered_a_prompt_can_be_stdin():
    master, slave = os.openpty()
    with open(master, "wb", 0) as keyboard, open(slave) as terminal:
        keyboard.write(b"yes\nmore\n")
        assert terminal.readline() == "yes\n"
        assert run_sync(["head", "-n", 1], stdin=terminal, timeout=20).stdout == "more\n"


class MacPoll:
    """``poll`` on a FIFO, as xnu's ``filt_vnode_common`` answers it: readable if it holds bytes,
    writable if it has room, whichever end asks. It never reports that the writer has left."""

    def register(self, descriptor, events=select.POLLIN | select.POLLPRI | select.POLLOUT):
        self.descriptor, self.events = descriptor, events

    def poll(self, timeout):
        real = select.poll()
        real.register(self.descriptor, select.POLLIN)
        ready = (sum(events for _, events in real.poll(0)) & select.POLLIN) | select.POLLOUT
        return [(self.descriptor, ready & self.events)] if ready & self.events else []


@pytest.fixture
def mac_fifo(tmp_path, monkeypatch):
    """``select`` stays, since xnu's ``fifo_select`` answers as Linux does."""
    mac = SimpleNamespace(**vars(native.select) | {"poll": MacPoll})
    monkeypatch.setattr(host_files, "native", SimpleNamespace(**vars(native) | {"select": mac}))
    monkeypatch.setattr(host_files, "_POLL_WORKS", False)
    os.mkfifo(path := tmp_path / "fifo")
    return path


def test_on_macos_a_fifo_with_no_writer_yet_is_not_empty_input(mac_fifo):
    with pytest.raises(TimeoutExpired, match="nothing was started"):
        run_sync(["cat"], stdin=mac_fifo, timeout=0.1)


def read_after(fifo, data):
    file = files.RunFile(FilePlan("stdin", str(fifo)))
    try:
        assert not file.open() and not file.open()
        fifo.write_bytes(data)
        assert file.open()
        return file.file.read()
    finally:
        file.close()


@pytest.mark.parametrize("data", [b"late", b""])
def test_on_macos_a_fifo_is_ready_once_its_writer_has_been(mac_fifo, data):
    assert read_after(mac_fifo, data) == data


def test_on_macos_a_fifo_is_waited_for_at_a_number_too_high_for_select(mac_fifo):
    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    if 0 <= limits[1] < 2048:
        pytest.skip("needs 2,048 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, limits[1]))
    try:
        while not held or held[-1] < 1024:
            held.append(os.open(os.devnull, os.O_RDONLY))
        assert read_after(mac_fifo, b"late") == b"late"
    finally:
        for descriptor in held:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_run_that_is_cancelled_twice_during_its_commit_has_succeeded(tmp_path, monkeypatch, seen):
    async def main():
        task = asyncio.create_task(
            cuprum.run(["echo", "new"], stdout=[File(path, atomic=True), len])
        )
        await eventually_async(syncing.is_set)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0.05)
        assert task.cancelled()  # The second one does not wait for the disk.
        may_go_on.set()
        await eventually_async(lambda: isinstance(seen[-1], cuprum.events.Finished))

    path, syncing, may_go_on = tmp_path / "file", threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda descriptor: (syncing.set(), may_go_on.wait(30)))
    asyncio.run(main())
    assert (path.read_text(), seen[-1].result.ok, seen[-1].result.late) == ("new\n", True, True)
