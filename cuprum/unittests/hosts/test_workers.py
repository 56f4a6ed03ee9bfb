"""Processes that end without ``atexit``, as the workers of ``multiprocessing`` do."""

import os

import pytest

from cuprum.unittests.hosts.dying_host import all_die, hosting
from cuprum.unittests.hosts.programs import workers as programs
from cuprum.unittests.hosts.second_interpreter import run_function
from cuprum.unittests.support import linux_only, written


@linux_only
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_leaves_no_watcher_however_it_ends(tmp_path, method):
    words = run_function(programs.end_workers_in_each_way, method, tmp_path / "out")
    assert words == ["0", "True", "True"]


def test_a_worker_that_is_killed_during_a_later_run_has_it_stopped(tmp_path):
    script = "trap 'echo TERM >signals' TERM; echo $$ >pids; kill -KILL $PPID; sleep 30 & wait"
    with hosting(tmp_path, programs.run_twice_in_a_worker, script=script) as (_, pids):
        all_die(pids)
    assert written(tmp_path / "signals") == ["TERM"]
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


@linux_only
def test_a_watcher_with_nothing_to_do_starts_no_python(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\ntouch "$0.started"\n')
    python.chmod(0o755)
    run_function(programs.await_the_watcher_of_a_child_that_has_exited, python)
    assert os.listdir(tmp_path) == ["python"]
