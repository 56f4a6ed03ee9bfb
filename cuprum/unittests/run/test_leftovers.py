"""What becomes of background jobs and pipes after a run has ended by itself."""

import psutil
import pytest

import cuprum
from cuprum import shell
from cuprum._system.posix.system import PosixSystem
from cuprum.unittests.support import alive, eventually, in_time, kill_own, python, thread_count

pytestmark = pytest.mark.hazard


def test_a_job_that_holds_the_pipe_is_cut_off_and_stopped(every_run):
    with in_time():
        result = every_run(shell("sleep 30 & echo done $!"), drain=0.1)
    word, job = result.stdout.split()
    assert (word, result.ok, result.truncated, result.late) == ("done", True, True, False)
    assert not alive(job)


def test_a_job_that_ends_within_the_drain_is_waited_for(every_run):
    result = every_run(shell("(sleep 0.1; echo job) & echo done"), drain=20)
    assert (sorted(result.stdout.split()), result.truncated) == (["done", "job"], False)


def test_a_job_without_a_pipe_gets_the_drain_too(run, tmp_path):
    run(shell("(sleep 0.1; touch finished) >/dev/null 2>&1 &"), drain=20, cwd=tmp_path)
    assert (tmp_path / "finished").exists()


def test_chatter_does_not_extend_the_drain(every_run):
    with in_time():
        result = every_run(shell("(for i in $(seq 300); do echo x; sleep .1; done) & echo done"))
    assert result.ok and result.truncated and "done" in result.stdout.split()


def test_the_deadline_ends_the_drain_without_a_timeout(run):
    with in_time():
        result = run(shell("sleep 30 & echo done"), timeout=0.5, drain=60)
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
        reaped = process._run.handle.run.launch.tree.children[0]
        eventually(lambda: reaped.reaped_at)
        with cuprum.start(["sleep", 30]) as stranger:
            # Pids cannot be made to wrap, so pretend that the stage was reaped long ago.
            reaped.pid, reaped.reaped_at = stranger.pid, reaped.reaped_at - 100
            process.stop_sync()
            assert stranger.wait_sync(0.1) is None
