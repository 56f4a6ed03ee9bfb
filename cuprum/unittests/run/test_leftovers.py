"""What becomes of background jobs and pipes after a run has ended by itself."""

import logging
import os
from contextlib import suppress

import psutil
import pytest

import cuprum
from cuprum import shell
from cuprum._system.posix.system import PosixSystem
from cuprum.testing import Script, simulate
from cuprum.unittests.support import (
    alive,
    bare_program,
    eventually,
    in_time,
    kill_own,
    python,
    thread_count,
)

pytestmark = pytest.mark.permissions


def test_with_leftovers_a_job_that_holds_the_pipe_is_cut_off_and_stopped(every_run):
    with in_time():
        result = every_run(shell("sleep 30 & echo done $!"), drain=0.1, leftovers="group")
    word, job = result.stdout.split()
    assert (word, result.ok, result.truncated, result.late) == ("done", True, True, False)
    assert not alive(job)


def test_a_job_that_ends_within_the_drain_is_waited_for(every_run):
    result = every_run(shell("(sleep 0.1; echo job) & echo done"), drain=20)
    assert (sorted(result.stdout.split()), result.truncated) == (["done", "job"], False)


def test_a_job_without_a_pipe_gets_the_drain_too(run, tmp_path):
    job = shell("(sleep 0.1; touch finished) >/dev/null 2>&1 &")
    run(job, drain=20, cwd=tmp_path, leftovers="group")
    assert (tmp_path / "finished").exists()


def test_chatter_does_not_extend_the_drain(every_run):
    with in_time():
        chatter = shell("(for i in $(seq 300); do echo x; sleep .1; done) & echo done")
        result = every_run(chatter, leftovers="group")
    assert result.ok and result.truncated and "done" in result.stdout.split()


def test_the_deadline_ends_the_drain_without_a_timeout(run):
    with in_time():
        result = run(shell("sleep 30 & echo done"), timeout=0.5, drain=60, leftovers="group")
    assert result.ok and result.truncated


JOB_AND_DAEMON = """
    import subprocess as s
    quiet = dict(stdout=s.DEVNULL, stderr=s.DEVNULL)
    print(*(s.Popen(["sleep", "30"], start_new_session=own, **quiet).pid for own in (False, True)))
"""


@pytest.mark.parametrize(
    ("leftovers", "left"),
    [("group", [False, True]), ("all", [False, False]), ("keep", [True, True])],
)
@pytest.mark.parametrize("code", [0, 1])
def test_leftovers(every_run, leftovers, left, code):
    target = python(f"{JOB_AND_DAEMON}\n    raise SystemExit({code})")
    pids = every_run(target, leftovers=leftovers, drain=0.1, check=False).stdout.split()
    found = [alive(pid) for pid in pids]
    for pid in filter(alive, pids):
        kill_own(pid)
    assert found == left


def test_pipe_holders_that_never_exit_cost_nothing(run):
    def holdings():
        return psutil.Process().num_fds(), thread_count()

    holders, most = [], (0, 0)
    try:
        for _ in range(30):
            result = run(shell("sleep 30 & echo $!"), drain=0.01, leftovers="keep")
            holders.append(result.stdout)
            assert result.truncated
            most = max(most, holdings()) if len(holders) <= 3 else most
        assert holdings()[0] <= most[0] and holdings()[1] <= most[1]
    finally:
        for pid in holders:
            kill_own(pid)


def test_a_clean_run_needs_no_search(monkeypatch):
    searches, search = [], PosixSystem.search
    monkeypatch.setattr(PosixSystem, "search", lambda _, q: searches.append(q) or search(q))
    cuprum.run_sync(shell("echo a") | shell("cat"))
    assert searches == []
    cuprum.run_sync(["true"], leftovers="all")
    assert len(searches) == 1


def test_a_stranger_that_got_a_reaped_stages_id_is_left_alone():
    with cuprum.start(shell("exit 0") | shell("sleep 30")) as process:
        reaped = process._run.tree.native.children[0]
        eventually(lambda: reaped.reaped_at)
        with cuprum.start(["sleep", 30]) as stranger:
            # Pids cannot be made to wrap, so pretend that the stage was reaped long ago.
            reaped.pid, reaped.reaped_at = stranger.pid, reaped.reaped_at - 100
            process.stop_sync()
            assert stranger.wait_sync(0.1) is None


HALF_THEN_THE_REST = ["bash", "-c", "exec > >(head -c 2; sleep 30; cat); echo abcdef"]


@pytest.mark.parametrize("options", [{}, {"idle_timeout": 60, "idle_on": "output"}])
def test_an_atomic_file_is_not_replaced_if_its_writer_was_stopped(every_run, tmp_path, options):
    path = tmp_path / "file"
    path.write_text("old")
    file = cuprum.File(path, atomic=True)
    with pytest.raises(cuprum.CuprumError, match=r"background job.*file' was not replaced") as info:
        every_run(HALF_THEN_THE_REST, stdout=file, drain=0.1, check=False, **options)
    result = info.value.result
    assert (result.outcome.name, result.returncode, result.truncated) == ("FAILED", 0, True)
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])


def test_a_stopped_job_is_named_and_spoils_no_other_file(every_run, tmp_path, caplog):
    script, path = shell("nohup sleep 30 >/dev/null 2>&1 & echo $!"), tmp_path / "pid"
    with caplog.at_level(logging.WARNING):
        file = cuprum.File(path, atomic=True)
        result = every_run(script, stdout=file, drain=0.3, leftovers="group")
    assert (result.leftovers, result.truncated) == ((int(path.read_text()),), False)
    assert f"pids [{result.leftovers[0]}]" in caplog.text


def test_a_timeout_has_no_leftovers(run):
    with pytest.raises(cuprum.TimeoutExpired) as info:
        run(shell("setsid sleep 30 & wait"), timeout=0.3)
    assert info.value.result.leftovers == ()


def test_a_stopped_writer_is_simulated(tmp_path):
    with simulate(), pytest.raises(cuprum.CuprumError, match="was not replaced"):
        job = Script().out("half").hold_pipes().command()
        cuprum.run_sync(job, stdout=cuprum.File(tmp_path / "file", atomic=True))


def test_a_master_alone_gets_the_signal_and_the_whole_tree_is_killed_after_grace():
    with cuprum.start(bare_program("run/master"), stop_target="stages", grace=2) as process:
        lines = process.lines()
        for _ in range(3):
            next(lines)
        result = process.stop_sync()
    *words, straggler = result.stdout.splitlines()[3:]
    assert (words, result.returncode, alive(straggler)) == (["worker retired"] * 2, 0, False)


@pytest.mark.parametrize("name", ["shared-daemon", "a-daemon-with-a-very-long-name"])
def test_a_named_daemon_is_spared_with_its_descendants_once_it_has_left(tmp_path, name):
    os.symlink("/bin/sh", tmp_path / name)
    family = "echo $$; sleep 30 & echo $!; (sleep 30 & echo $!); wait"
    script = '(setsid "$1" -c "$2" >spared &); "$1" -c "$2" >ours & wait'

    def pids(file):
        with suppress(FileNotFoundError):
            return len(words := (tmp_path / file).read_text().split()) == 3 and words

    options = {"cwd": tmp_path, "spare": [name], "stderr": cuprum.DEVNULL}
    with cuprum.start(shell(script, f"./{name}", family), **options) as process:
        spared, ours = eventually(lambda: pids("spared")), eventually(lambda: pids("ours"))
        assert not process.stop_sync().survivors
    found = [alive(pid) for pid in spared + ours]
    for pid in filter(alive, spared):
        kill_own(pid)
    assert found == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    "options", [{"spare": "tmux"}, {"spare": [""]}, {"spare": ["x"] * 999}, {"stop_target": "all"}]
)
def test_a_mistake_in_who_is_stopped_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        cuprum.run_sync(["true"], **options)


def test_a_stray_that_died_while_a_search_was_slow_is_no_survivor(monkeypatch):
    searches, search = [], PosixSystem.search

    def slow_after_the_first(_, queries):
        searches.append(queries)
        eventually(lambda: len(searches) == 1 or process._run.is_done)
        return search(queries)

    monkeypatch.setattr(PosixSystem, "search", slow_after_the_first)
    script = shell("trap '' TERM; setsid sh -c 'echo $$; exec sleep 30' & wait")
    with cuprum.start(script, grace=0, drain=2) as process:
        stray = next(process.lines())
        assert (process.stop_sync().survivors, alive(stray)) == ((), False)
