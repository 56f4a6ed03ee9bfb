"""The interpreter that runs the commands is itself in an awkward state, or dies."""

import asyncio
import os
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest

import cuprum
import cuprum.events
from cuprum import shell
from cuprum._core import reducer
from cuprum._core.events import WaiterLeft
from cuprum._engine import executor
from cuprum._host import native
from cuprum._system import engines
from cuprum.unittests import portable
from cuprum.unittests.hosts.programs import host as programs
from cuprum.unittests.hosts.second_interpreter import run_function
from cuprum.unittests.support import alive, eventually, in_time, linux_only, thread_count, written


def supervisor_system():
    return engines.current_engine().loop_for_new_run().system


def run_alone(program, *args, **options):
    """Without the watchdog, whose thread would make a fork warn and a forked child's exit hang."""
    return run_function(program, *args, watchdog=False, **options)


def test_a_missing_program_leaks_nothing_however_often(run):
    async def many():
        for _ in range(200):
            with pytest.raises(cuprum.ProgramNotFound):
                await cuprum.run(["no-such-program"])

    if run is not cuprum.run_sync:
        return asyncio.run(many())
    for _ in range(200):
        with pytest.raises(cuprum.ProgramNotFound):
            run(["no-such-program"])


def test_running_out_of_descriptors_at_any_point(way):
    assert set(run_alone(programs.run_with_ever_more_descriptors, way)) >= {"stage-0", "a"}


def test_an_ignored_sigchld_never_gives_a_success(way):
    assert run_alone(programs.ignore_sigchld, way) == ["None", "True"]


def test_over_1024_descriptors_and_a_closed_stdin(way):
    assert run_alone(programs.open_1100_descriptors_and_close_stdin, way) == ["True"] * 9


@pytest.mark.parametrize("going", ["plain", "atomic file", "transform", "leftover"])
def test_nothing_of_ours_stays_in_the_place_of_a_closed_standard_stream(tmp_path, going):
    """The host may later put a file there, which we would then use, and close."""
    assert run_alone(programs.close_the_standard_streams, going, cwd=tmp_path) == ["0"]


def test_a_host_that_dies_of_sigpipe_survives_our_writes(way):
    assert run_alone(programs.write_to_a_closed_pipe_with_sigpipe_fatal, way) == ["3"]


def test_children_inherit_no_other_descriptor():
    assert run_alone(programs.offer_an_inheritable_descriptor) == ["1"]


def test_a_run_outlives_the_thread_that_started_it():
    jobs = []
    thread = threading.Thread(target=lambda: jobs.append(cuprum.detach(["cat"], stdin=cuprum.PIPE)))
    thread.start()
    thread.join()
    assert jobs[0].request_sync("still here", timeout=10) == "still here"
    jobs[0].close_stdin()
    assert jobs[0].wait_sync().ok


def test_a_fork_in_mid_run_harms_neither_side(way):
    assert sorted(run_alone(programs.fork_in_mid_run, way)) == ["SUCCEEDED", "child", "parent"]


def test_a_forked_child_does_not_hold_the_input_open():
    assert run_alone(programs.end_an_input_while_a_forked_child_lives) == ["True"]


def test_commands_run_at_exit_and_detached_jobs_are_stopped_gracefully():
    with in_time():
        words = run_alone(programs.exit_with_a_detached_job_and_a_last_command)
    assert words == ["last", "stopped"]


@pytest.mark.asyncio
async def test_the_blocking_call_works_inside_an_event_loop():
    assert cuprum.run_sync(["echo", "x"]).stdout == "x\n"


def test_many_threads_at_once():
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda n: cuprum.run_sync(["echo", n]).stdout, range(200)))
    assert outputs == [f"{n}\n" for n in range(200)]


def test_the_supervisor_retires_when_idle():
    before = thread_count()
    with cuprum.start(["sleep", 30]):
        assert thread_count() == before + 1
    eventually(lambda: thread_count() == before)


@pytest.mark.parametrize("broken", ["poll", "step"])
def test_if_the_supervisor_fails_every_waiter_hears_and_the_trees_die(monkeypatch, broken, seen):
    def fail(*args):
        raise ZeroDivisionError

    jobs = [cuprum.detach(shell("setsid sleep 30 & echo $!; wait")) for _ in range(2)]
    pids = [job.pid for job in jobs] + [next(job.lines()) for job in jobs]
    with monkeypatch.context() as patch:
        owner = executor if broken == "step" else supervisor_system()
        patch.setattr(owner, broken, fail)
        jobs[0]._run.stop_requests.tell(WaiterLeft(0))
        for job in jobs:
            with pytest.raises(ZeroDivisionError):
                job.wait_sync(15)
    eventually(lambda: not any(map(alive, pids)))
    finished = [event for event in seen if isinstance(event, cuprum.events.Finished)]
    assert [event.result.outcome for event in finished] == [cuprum.Outcome.FAILED] * 2
    assert cuprum.run_sync(["true"]).ok


@pytest.mark.parametrize("options", [{}, {"idle_timeout": 60}], ids=["handed over", "supervised"])
def test_a_reducer_that_fails_at_its_first_step_hangs_no_run(monkeypatch, tmp_path, options):
    def advance(*args, real=reducer._advance):
        if threading.get_ident() in engines.supervisor_threads():
            eventually(lambda: written(tmp_path / "pid"))
            raise ZeroDivisionError
        return real(*args)

    monkeypatch.setattr(reducer, "_advance", advance)
    with pytest.raises(ZeroDivisionError):
        cuprum.run_sync(shell("echo $$ >pid; exec sleep 30"), cwd=tmp_path, **options)
    assert not alive(int(*written(tmp_path / "pid")))


def test_the_portable_path_really_is_the_one_under_test(monkeypatch):
    portable.switch_off(monkeypatch)
    with cuprum.start(["sleep", 30]):
        poller = supervisor_system()._poller
        eventually(lambda: poller._polled_children)
        assert type(poller._queue).__name__ == "poll"


def failing(kind):
    target, options = {
        "CommandFailed": (shell("echo out; echo err >&2; exit 3"), {}),
        "TimeoutExpired": (shell("echo out; sleep 30"), {"timeout": 0.4}),
        "OutputLimitExceeded": (["echo", "too long"], {"max_output": 2}),
        "ProgramNotFound": (["no-such-program"], {}),
        "PathNotFound": (["true"], {"cwd": "/no/such/directory"}),
        "BatchFailed": ([["false"]], {}),
    }[kind]
    (cuprum.run_many_sync if kind == "BatchFailed" else cuprum.run_sync)(target, **options)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")  # The test runner has threads.
def test_errors_cross_a_process_pool_whole():
    kinds = "CommandFailed TimeoutExpired OutputLimitExceeded ProgramNotFound PathNotFound"
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        errors = {kind: pool.submit(failing, kind).exception() for kind in kinds.split()}
        batch = pool.submit(failing, "BatchFailed").exception().batch
    for kind, error in errors.items():
        again = pickle.loads(pickle.dumps(error))
        assert (type(error).__name__, str(again), again.result) == (kind, str(error), error.result)
    failed, timed_out, missing = map(
        errors.get, ["CommandFailed", "TimeoutExpired", "ProgramNotFound"]
    )
    assert (failed.returncode, failed.stdout, failed.stderr) == (3, "out\n", "err\n")
    assert (timed_out.timeout, timed_out.clock, timed_out.stdout) == (0.4, "timeout", "out\n")
    assert (missing.errno, missing.filename) == (2, "no-such-program")
    assert batch.failures == [0]


def test_a_host_with_no_thread_to_spare(monkeypatch):
    def refuse(*args):
        raise RuntimeError("can't start new thread")

    with cuprum.start(["sleep", 30], timeout=0.5, grace=0.1) as process:
        with monkeypatch.context() as patch, pytest.raises(cuprum.TimeoutExpired):
            patch.setattr(native.thread, "start_new_thread", refuse)
            process.wait_sync()
    assert not alive(process.pid) and not process.stop_sync().search_failed
    engines.retire_idle_supervisors()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(native.thread, "start_new_thread", refuse)
        cuprum.run_sync(["true"])
    assert cuprum.run_sync(["true"]).ok


def test_a_detached_run_that_gets_no_thread_is_quietly_left_to_the_next_wait(monkeypatch):
    def refuse(thread):
        refused.append(thread.name)
        raise RuntimeError("can't create new thread at interpreter shutdown")

    refused, printed = [], []
    monkeypatch.setattr(sys, "unraisablehook", printed.append)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        process = cuprum.detach(["echo", "done"])
        eventually(lambda: refused)
    assert process.wait_sync().stdout == "done\n"
    engines.retire_idle_supervisors()
    assert (refused, printed) == (["cuprum-conclusion"], [])


def test_no_fork_is_warned_of_our_threads():
    assert run_alone(programs.fork_after_each_run) == []


@linux_only
def test_the_working_directory_may_be_named_by_a_descriptor(tmp_path):
    directory = os.open(tmp_path, os.O_RDONLY)
    try:
        result = cuprum.run_sync(["pwd", "-P"], cwd=f"/proc/self/fd/{directory}")
    finally:
        os.close(directory)
    assert result.stdout == f"{tmp_path.resolve()}\n"
