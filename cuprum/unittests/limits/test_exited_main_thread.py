"""A process whose main thread has called ``pthread_exit`` looks like a zombie, and runs on."""

import os

import cuprum
from cuprum import shell
from cuprum.unittests.limits.helpers import MB, exceeded, needs_proc
from cuprum.unittests.support import GENEROUS, bare_program, eventually

pytestmark = needs_proc


def holding(size):
    return bare_program("limits/exited_main_thread", size).argv


def runs_on(pid):
    try:
        return len(os.listdir(f"/proc/{pid}/task")) > 1
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_its_memory_counts(run):
    exceeded(run, holding(80 * MB), memory=50 * MB)


def test_its_memory_is_added_to_that_of_others(run):
    exceeded(run, shell('"$@" & "$@"; wait', *holding(30 * MB)), memory=55 * MB)


def test_as_a_daemon_it_is_found_by_its_mark(run):
    result = run(shell('(setsid "$@" 2>&- &) | head -1', *holding(0)), leftovers="all", drain=0.2)
    pid = int(result.stdout)
    if survived := runs_on(pid):
        os.kill(pid, 9)
    assert (survived, result.leftovers) == (False, (pid,))


def test_it_is_described():
    with cuprum.start(holding(30 * MB)) as process:
        process.ready_sync(line=str(process.pid), timeout=GENEROUS)
        eventually(lambda: process.tree()[0].waiting_for == "sleep")
        (info,) = process.tree()
    assert info.memory > 30 * MB and info.argv[-1] == str(30 * MB)
