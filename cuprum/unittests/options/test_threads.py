"""Threads follow the scopes and budgets of the main thread, or are refused."""

import asyncio
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context

import pytest

import cuprum
import cuprum.subprocess
from cuprum import Job, Outcome, Via, budget, remaining, run_sync, scope, shell_session
from cuprum.unittests.support import GENEROUS, WINDOWS, eventually, on_loop

pytestmark = pytest.mark.skipif(WINDOWS, reason="needs sh")
not_inherited = pytest.mark.skipif(
    getattr(sys.flags, "thread_inherit_context", False), reason="each thread copies the context"
)

REMOTE = Via(["env", "PLACE=remote"])
SAFEGUARDS = {"dry_run": True, "via": REMOTE, "allow": ["true"]}


def _start(argv, folder):
    with cuprum.start(argv) as process:
        process.wait_sync()


def _session(argv, folder):
    with shell_session() as sh:
        sh.run_sync('"$@"', *argv)


ENTRY_POINTS = {
    "run_sync": lambda argv, folder: run_sync(argv),
    "run": lambda argv, folder: on_loop("asyncio", lambda: cuprum.run(argv)),
    "start": _start,
    "batch": lambda argv, folder: cuprum.run_many_sync([argv, Job(argv)]),
    "session": _session,
    "subprocess": lambda argv, folder: cuprum.subprocess.run(argv),
    "detach": lambda argv, folder: cuprum.detach(argv).wait_sync(),
    "submit": lambda argv, folder: cuprum.submit(argv, folder / "run").wait_sync(),
}


@pytest.fixture
def note(tmp_path):
    return tmp_path / "note"


@pytest.fixture(params=ENTRY_POINTS)
def entry_point(request):
    return request.param


@pytest.fixture
def work(entry_point, note):
    """Writes the note, which says where it ran."""
    argv = ["sh", "-c", 'echo "${PLACE-here}" >"$0"', str(note)]
    return lambda: ENTRY_POINTS[entry_point](argv, note.parent)


@pytest.fixture
def older():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield pool


def in_new_pool(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def place():
    return run_sync(["sh", "-c", "printf %s ${PLACE-here}"]).stdout


def test_a_pool_in_a_dry_run_starts_nothing(work, entry_point, note):
    refusal = [ValueError] * (entry_point in ("start", "detach", "submit"))
    with scope(dry_run=True), suppress(*refusal):
        in_new_pool(work)
    assert not note.exists()


def test_a_pool_follows_via(work, entry_point, note):
    if entry_point == "subprocess":
        with scope(via=REMOTE), pytest.raises(ValueError, match="cannot be used with via"):
            in_new_pool(work)
        return
    with scope(via=REMOTE):
        in_new_pool(work)
    assert note.read_text() == "remote\n"


@pytest.mark.parametrize("entry_point", list(ENTRY_POINTS)[:-2])
def test_a_pool_follows_a_budget(work, note):
    errors = cuprum.CuprumError, cuprum.subprocess.TimeoutExpired
    with budget(0), pytest.raises(errors, match="budget"):
        in_new_pool(work)
    assert not note.exists()


def test_a_plain_thread_follows_and_can_add_blocks_of_its_own():
    seen = []

    def main():
        with scope(timeout=GENEROUS), budget(900):
            seen.extend([place(), remaining() <= 600])

    thread = threading.Thread(target=main)
    with scope(via=REMOTE), budget(600):
        thread.start()
        thread.join()
    assert seen == ["remote", True]


@pytest.mark.parametrize("name", SAFEGUARDS)
def test_an_older_thread_is_refused_until_the_block_ends(older, work, note, name):
    with scope(**{name: SAFEGUARDS[name]}), pytest.raises(RuntimeError, match=f"older.*{name}="):
        older.submit(work).result()
    assert not note.exists() and older.submit(place).result() == "here"


def test_an_older_thread_ignores_other_options_and_budgets(older):
    with scope(env={"PLACE": "block"}, dry_run=False, via=None), budget(0):
        assert older.submit(place).result() == "here"


def test_an_older_thread_may_have_its_own_scope_or_be_given_a_context(older):
    with scope(via=REMOTE):
        assert older.submit(scope()(place)).result() == "here"
        assert older.submit(copy_context().run, place).result() == "remote"


@not_inherited
def test_an_inner_block_matters_only_if_it_changes_a_safeguard():
    with scope(via=REMOTE), ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # The worker outlives the first, and is older than the second.
            with scope(timeout=GENEROUS):
                assert pool.submit(place).result() == "remote"
        with scope(via=None), pytest.raises(RuntimeError, match="older"):
            pool.submit(place).result()


@not_inherited
@pytest.mark.parametrize("name", [*SAFEGUARDS, "cwd", "env"])
@pytest.mark.parametrize("has_own_scope", [False, True])
def test_work_that_is_still_queued_when_the_block_ends_is_refused(work, note, name, has_own_scope):
    value = {**SAFEGUARDS, "cwd": "/", "env": {"A": "1"}}[name]
    has_ended = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with scope(**{name: value}):
            pool.submit(has_ended.wait, GENEROUS)
            late = pool.submit(scope(timeout=GENEROUS)(work) if has_own_scope else work)
        has_ended.set()
        with pytest.raises(RuntimeError, match=f"outlived.*{name}="):
            late.result()
        assert pool.submit(copy_context().run, place).result() == "here"
    assert not note.exists()


@not_inherited
def test_a_worker_is_free_of_a_budget_and_a_timeout_once_their_blocks_end():
    with ThreadPoolExecutor(1) as pool:
        with budget(0), scope(timeout=0):
            assert pool.submit(remaining).result() == 0
        assert pool.submit(place).result() == "here"


def test_the_block_of_a_task_or_of_another_thread_affects_no_other_thread(older, loop):
    async def main():
        with scope(via=REMOTE):
            return older.submit(place).result()

    assert loop(main) == "here"
    assert in_new_pool(scope(via=REMOTE)(lambda: older.submit(place).result())) == "here"


@not_inherited
def test_to_thread_goes_by_its_task_whenever_its_worker_started():
    with asyncio.Runner() as runner:
        with scope(via=REMOTE):
            assert runner.run(asyncio.to_thread(place)) == "here"
            assert runner.run(asyncio.to_thread(place), context=copy_context()) == "remote"
        assert runner.run(asyncio.to_thread(place)) == "here"


@not_inherited
@pytest.mark.parametrize("from_thread", [False, True])
def test_a_callback_of_an_earlier_process_is_not_moved_by_a_later_block(older, from_thread):
    seen = []

    def detach():
        return cuprum.detach(["cat"], stdin=cuprum.PIPE, on_line=lambda _: seen.append(place()))

    with scope(env={"PLACE": "block"}) if from_thread else nullcontext():
        process = older.submit(detach).result() if from_thread else detach()
    try:
        with nullcontext() if from_thread else scope(via=REMOTE):
            process.send_sync("line\n")
            eventually(lambda: seen)
    finally:
        process.stop_sync()
    assert seen == ["here"]


def test_the_runs_of_a_session_itself_follow_no_block(tmp_path):
    def use_session():
        with shell_session(cwd=tmp_path) as sh:
            sh.run_sync("trap 'touch trapped' EXIT")

    events = []
    with scope(observe=events.append):
        in_new_pool(use_session)
    assert (tmp_path / "trapped").exists() and len({event.run_id for event in events}) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_a_worker_forks_stays_in_the_dry_run():
    def fork():
        if (pid := os.fork()) == 0:
            try:
                os._exit(run_sync(["true"]).outcome is not Outcome.SKIPPED)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1]

    with scope(dry_run=True):
        assert in_new_pool(fork) == 0
