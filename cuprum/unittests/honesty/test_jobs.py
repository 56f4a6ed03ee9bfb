"""A job that has let go of the output runs on. One that we cut off is the run's failure."""

import subprocess
import sys
from pathlib import Path

import pytest

import cuprum
from cuprum import DEVNULL, INHERIT, CuprumError, File, Limits, Outcome, shell
from cuprum.unittests.support import alive, kill_own, linux_only, tuned_only, written

SERVER = "nohup sleep 30 >log 2>&1 & echo $! >server"
HOLDER = "sleep 30 & echo $! >holder"
DAEMON = "mkfifo up; setsid sh -c 'echo $$ >daemon; echo >up; exec sleep 30' & cat up"


def outlived(*names):
    """Whether each of the processes that these files name was alive. None is afterwards."""
    pids = [written(Path(name))[0] for name in names]
    found = [alive(pid) for pid in pids]
    for pid in filter(alive, pids):
        kill_own(pid)
    return found


@pytest.mark.parametrize("stdout", [cuprum.CAPTURE, INHERIT, Path("out"), File("out", atomic=True)])
def test_a_server_that_has_let_go_runs_on(every_run, via, stdout):
    result = every_run(shell(SERVER), via=via, stdout=stdout)
    assert (outlived("server"), result.truncated, result.leftovers) == ([True], False, ())


def test_output_that_is_discarded_cannot_be_held(run, via):
    result = run(shell(HOLDER), via=via, stdout=DEVNULL, stderr=DEVNULL, drain=0.05)
    assert (outlived("holder"), result.truncated) == ([True], False)


@tuned_only
@linux_only
def test_a_job_that_only_reads_the_output_does_not_hold_it(run):
    run(shell("sleep 30 3<out >/dev/null 2>&1 & echo $! >server"), stdout=Path("out"))
    assert outlived("server") == [True]


def test_it_runs_on_after_the_command_line_has_exited():
    subprocess.run([sys.executable, "-m", "cuprum", "--", "sh", "-c", SERVER], check=True)
    assert outlived("server") == [True]


def test_it_is_stopped_on_request(run, via):
    assert run(shell(SERVER), via=via, leftovers="group", drain=0.05).ok
    assert outlived("server") == [False]


def test_limits_ask_for_that_too_but_not_for_output_to_be_cut(run):
    assert run(shell(SERVER), limits=Limits(), drain=0.3).ok and outlived("server") == [False]
    with pytest.raises(CuprumError, match="background job"):
        run(shell(HOLDER), limits=Limits(), drain=0.05)


def test_it_goes_with_a_run_that_is_ended_early(via):
    with cuprum.start(shell(f"{SERVER}; echo up; sleep 30"), via=via) as process:
        process.ready_sync(line="up", timeout=30)
    assert outlived("server") == [False]


@pytest.mark.parametrize("job", ["sleep 30", "while echo x; do sleep 0.01; done"])
def test_a_job_that_holds_the_output_fails_the_run_and_all_jobs_go(every_run, via, job):
    script = shell(f"{SERVER}; timeout 30 sh -c '{job}' & echo $! >holder")
    with pytest.raises(CuprumError, match=r"background job.*drain.*leftovers=") as caught:
        every_run(script, via=via, drain=0.1, check=False)
    result = caught.value.result
    assert (result.outcome, result.returncode, result.truncated) == (Outcome.FAILED, 0, True)
    assert outlived("server", "holder") == [False, False]


@tuned_only
@linux_only
def test_so_does_one_that_holds_our_own_stream(run, via):
    with pytest.raises(CuprumError, match="background job"):
        run(shell(HOLDER), via=via, stdout=INHERIT, stderr=DEVNULL, drain=0.05)
    assert outlived("holder") == [False]


@pytest.mark.parametrize(("leftovers", "is_alive"), [("group", False), ("keep", True)])
def test_unless_leftovers_was_given(run, via, leftovers, is_alive):
    result = run(shell(HOLDER), via=via, drain=0.05, leftovers=leftovers)
    assert result.ok and result.truncated and outlived("holder") == [is_alive]


@tuned_only
@linux_only
def test_a_daemon_that_holds_it_is_not_stopped_and_nor_is_a_server_beside_it(run, via):
    result = run(shell(f"{SERVER}; {DAEMON}"), via=via, drain=0.3)
    assert result.ok and result.truncated and outlived("server", "daemon") == [True, True]


def test_a_batch_and_a_durable_run_record_the_failure(via):
    batch = cuprum.run_many_sync(
        [shell(HOLDER), ["true"]], via=via, drain=0.05, check=False, limit=2
    )
    assert batch.failures == [0] and "background job" in str(batch.results[0].error)
    with pytest.raises(CuprumError, match="background job"):
        cuprum.submit(shell(HOLDER), "run", via=via, drain=0.05).wait_sync()
