"""Processes that end without ``atexit``, as the workers of ``multiprocessing`` do."""

import os

import pytest

from cuprum.unittests.hosts.dying_host import all_die, hosting
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import linux_only, written

# As a subreaper it inherits every orphan, and like many a pid 1 it does not reap them.
SUBREAPER = """
    import ctypes, multiprocessing, psutil
    PR_SET_CHILD_SUBREAPER = 36
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
"""


@linux_only
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_leaves_no_watcher_however_it_ends(tmp_path, method):
    code = """
        context = multiprocessing.get_context(sys.argv[1])
        worker = context.Process(target=run_sync, args=[["true"]])
        worker.start()
        worker.join()
        print(worker.exitcode)
        for options in ({}, {"stdout": File(sys.argv[2], atomic=True)}):
            with context.Pool(1) as pool:  # Leaving it sends SIGTERM.
                print(pool.apply(run_sync, [["true"]], options).ok)
        print(*(each.name() for each in psutil.Process().children() if each.name() == "sh"))
    """
    assert in_host(SUBREAPER, code, args=[method, tmp_path / "out"]) == ["0", "True", "True"]


def test_a_worker_that_is_killed_during_a_later_run_has_it_stopped(tmp_path):
    code = """
        import multiprocessing

        def work():
            run_sync(["true"])
            run_sync(shell(sys.argv[1]), stdout=File("out", atomic=True), grace=1)

        multiprocessing.get_context("fork").Process(target=work).start()
    """
    script = "trap 'echo TERM >signals' TERM; echo $$ >pids; kill -KILL $PPID; sleep 30 & wait"
    with hosting(tmp_path, code, script=script) as (_, pids):
        all_die(pids)
    assert written(tmp_path / "signals") == ["TERM"]
    assert sorted(os.listdir(tmp_path)) == ["pids", "signals"]


@linux_only
def test_a_watcher_with_nothing_to_do_starts_no_python(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\ntouch "$0.started"\n')
    python.chmod(0o755)
    code = """
        sys.executable = sys.argv[1]
        if not (child := os.fork()):
            run_sync(["true"])
            os._exit(0)
        os.waitpid(child, 0)
        for watcher in psutil.Process().children():
            watcher.wait(GENEROUS)
    """
    in_host(SUBREAPER, code, args=[python])
    assert os.listdir(tmp_path) == ["python"]
