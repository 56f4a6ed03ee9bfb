"""A child inherits what its caller has at the moment of the call, and nothing else."""

import asyncio
import errno
import os
import subprocess

import pytest

import cuprum
from cuprum.unittests.hosts.programs import inheritance as programs
from cuprum.unittests.hosts.second_interpreter import run_function
from cuprum.unittests.support import GENEROUS, in_time, linux_only


@linux_only
def test_each_child_has_the_mask_and_priority_of_its_own_thread(way):
    assert run_function(programs.change_mask_and_priority_in_a_thread, way) == ["same"] * 4


@linux_only
def test_a_change_of_mask_and_priority_between_runs_reaches_the_next_child(way):
    assert run_function(programs.change_mask_and_priority_between_runs, way) == ["same"] * 4


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "async"])
def test_each_target_of_a_batch_runs_where_it_was_yielded(blocking, tmp_path, monkeypatch):
    folders = [tmp_path.resolve() / str(n) for n in range(20)]

    def targets():
        for folder in folders:
            folder.mkdir()
            monkeypatch.chdir(folder)
            yield ["pwd", "-P"]

    if blocking:
        batch = cuprum.run_many_sync(targets(), limit=8)
    else:
        batch = asyncio.run(cuprum.run_many(targets(), limit=8))
    assert [result.stdout for result in batch.results] == [f"{folder}\n" for folder in folders]


def test_no_child_writes_into_a_file_that_the_host_opens_after_a_timeout(way, tmp_path):
    run_function(programs.open_files_after_each_timeout, way, tmp_path)
    assert {path.read_text() for path in tmp_path.iterdir()} == {""}


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "script"
    path.write_text("#!/bin/sh\necho ran\n")
    path.chmod(0o755)
    with path.open("a"):
        try:
            subprocess.run([path], stdout=subprocess.DEVNULL, timeout=GENEROUS)
        except OSError as error:
            assert error.errno == errno.ETXTBSY
            return path
    pytest.skip("this system runs a script that is open for writing")


def test_a_script_whose_writer_is_about_to_close_it_is_tried_again(way, script):
    assert run_function(programs.run_a_script_that_is_open_for_writing, way, script) == ["ran"]


def test_a_script_whose_writer_never_closes_it_is_given_up(run, script):
    with script.open("a"), in_time(), pytest.raises(cuprum.SpawnError) as caught:
        run([os.fspath(script)], timeout=30)
    assert caught.value.errno == errno.ETXTBSY
