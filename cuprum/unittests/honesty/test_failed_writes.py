"""A write that fails is the failure of its run, and names the file."""

import errno
import os
import pickle
import stat
from pathlib import Path

import pytest

import cuprum
from cuprum import CAPTURE, CuprumError, File, Job, Retry, shell
from cuprum.unittests.support import disk_full_at, linux_only

# As sqlite3 and node do, it exits 0 whatever becomes of its writes.
CARELESS = shell("trap '' XFSZ; head -c 3000000 /dev/zero; exit 0")
FULL = Path("/dev/full")


def test_a_cut_dump_never_replaces_the_good_one(run, via):
    Path("my dump").write_text("good")
    with disk_full_at(100_000), pytest.raises(CuprumError, match="my dump'") as caught:
        run(CARELESS, stdout=File("my dump", atomic=True), via=via, check=False)
    assert (caught.value.errno, caught.value.result.ok) == (errno.EFBIG, False)
    assert (os.listdir(), Path("my dump").read_text()) == (["my dump"], "good")


def test_the_child_writes_an_atomic_file_through_a_pipe(run):
    run(shell("[ -p /dev/stdout ] && echo pipe"), stdout=File("out", atomic=True))
    assert Path("out").read_text() == "pipe\n" and stat.S_ISREG(os.stat("out").st_mode)


def test_that_pipe_is_not_for_on_line_or_readers():
    lines, script = [], shell("echo data; echo progress >&2")
    with cuprum.start(script, stdout=File("out", atomic=True), on_line=lines.append) as process:
        assert list(process.lines("both")) == ["progress"]
    assert lines == ["progress"]


@linux_only
@pytest.mark.parametrize("is_open", [False, True])
def test_the_error_is_ours_and_an_oserror(run, via, is_open):
    with open(FULL, "wb", buffering=0) as file, pytest.raises(OSError) as caught:
        run(["echo", "data"], stdout=[file if is_open else FULL, CAPTURE], via=via, check=False)
    for error in (
        caught.value,
        caught.value.result.error,
        pickle.loads(pickle.dumps(caught.value)),
    ):
        assert isinstance(error, CuprumError) and "No space left" in str(error)
        assert (error.errno, error.filename) == (errno.ENOSPC, "/dev/full")


@linux_only
def test_it_costs_a_batch_only_that_run():
    jobs = [Job(["echo", "a"], stdout=[FULL, CAPTURE]), Job(["echo", "b"])]
    with pytest.raises(cuprum.BatchFailed, match="/dev/full") as caught:
        cuprum.run_many_sync(jobs, stop_on_failure=False)
    assert [each.ok for each in caught.value.batch.results] == [False, True]


def test_an_oserror_of_the_users_own_sink_is_passed_on_as_it_is(run):
    def sink(data):
        raise error

    error = OSError(errno.ECONNRESET, "reset")
    with pytest.raises(OSError) as caught:
        run(["echo", "data"], stdout=sink)
    assert caught.value is error


@linux_only
def test_remote_output_that_cannot_be_passed_on(run, sshd):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb"), pytest.raises(BrokenPipeError, match="stdout") as caught:
        run(["echo", "data"], stdout=writer, via=sshd.via(), check=False)
    assert not caught.value.result.ok
    with pytest.raises(CuprumError, match="/dev/full"):
        run(["echo", "data"], stdout=FULL, via=sshd.via(), check=False)


def test_a_spool_that_cannot_grow_adds_nothing_to_the_file(run):
    with disk_full_at(100_000), pytest.raises(CuprumError, match="could not be written"):
        run(CARELESS, stdout=File("rows", append=True), retry=Retry(2))
    assert Path("rows").read_bytes() == b""
