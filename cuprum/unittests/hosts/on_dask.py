"""The Dask recipe, on a real cluster. It has its own tox environment: ``tox -e dask``."""

import os
import signal

import psutil
import pytest
from distributed import Client

from cuprum import CommandFailed, TimeoutExpired, cmd, shell
from cuprum.unittests.support import alive, eventually, written
from cuprum.unittests.test_examples import example, load

recipe = load("on_dask")


@pytest.fixture
def _nothing_left():
    """Dask keeps threads and a resource tracker of its own, so children are checked by pid."""


@pytest.fixture(scope="module")
def client():
    with recipe.local_cluster() as cluster, Client(cluster) as client:
        yield client


def test_the_recipe_runs():
    assert example("on_dask").stdout == "0\n1\n2\n3\n"


def test_results_and_errors_come_back_whole(client):
    commands = [
        cmd("echo", "a") | cmd("cat"),
        shell("echo e >&2; exit 3"),
        shell("echo b; sleep 30"),
    ]
    good, failed, slow = recipe.submit(client, commands, timeout=1)
    assert good.result().stdout == "a\n"
    with pytest.raises(CommandFailed) as caught:
        failed.result()
    assert (caught.value.returncode, caught.value.stderr) == (3, "e\n")
    with pytest.raises(TimeoutExpired) as caught:
        slow.result()
    assert (caught.value.timeout, caught.value.result.stdout) == (1, "b\n")


def test_killing_a_worker_leaves_no_child(client, tmp_path):
    # More than a pipe holds, so that the spawn is over and done with before the worker is killed.
    script = "test -e pids && exit; head -c 1000000 /dev/zero; "
    script += "trap '' TERM; sleep 30 & echo $PPID $$ $! >pids; wait"
    (retried,) = recipe.submit(client, [shell(script, cwd=tmp_path)], timeout=60)
    worker, *children = eventually(lambda: written(tmp_path / "pids"))
    assert psutil.Process(int(worker)).ppid() == os.getpid() and all(map(alive, children))
    os.kill(int(worker), signal.SIGKILL)
    eventually(lambda: not any(map(alive, children)))
    assert retried.result(timeout=60).ok
