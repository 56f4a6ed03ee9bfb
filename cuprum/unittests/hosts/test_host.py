"""The interpreter that runs the commands is itself in an awkward state, or dies."""

import asyncio
import os
import pickle
import textwrap
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest

import cuprum
import cuprum.events
from cuprum import shell
from cuprum._core.events import WaiterLeft
from cuprum._engine import executor
from cuprum._host import native
from cuprum._system import engines
from cuprum.unittests import portable
from cuprum.unittests.support import (
    alive,
    eventually,
    in_time,
    linux_only,
    run_host,
    thread_count,
)


def supervisor_system():
    return engines.current_engine().loop_for_new_run().system


def host(call, code, *args):
    return run_host(call + textwrap.dedent(code), *args)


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


def test_running_out_of_descriptors_at_any_point(host_call):
    code = """
        import errno, resource, anyio, psutil
        from cuprum._system.engines import retire_idle_supervisors
        target = shell("echo a") | cmd("cat") | cmd("cat")
        call(target, leftovers="all")
        retire_idle_supervisors()
        open_now = lambda: len(os.listdir("/dev/fd"))
        before, hard = open_now(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for room in range(3, 32):
            resource.setrlimit(resource.RLIMIT_NOFILE, (before + room, hard))
            try:
                print(call(target, timeout=20, grace=0.2).stdout)
            except SpawnError as error:
                assert error.errno == errno.EMFILE and "ulimit" in str(error), error
                print(f"stage-{error.result.failed_stage}")
            resource.setrlimit(resource.RLIMIT_NOFILE, (before + 100, hard))
            retire_idle_supervisors()
            assert open_now() == before and not psutil.Process().children(), room
    """
    assert set(host(host_call, code)) >= {"stage-0", "a"}


def test_an_ignored_sigchld_never_gives_a_success(host_call):
    code = """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            call(shell("exit 3"), timeout=20)
        except CommandFailed as error:
            print(error.returncode, "SIGCHLD" in str(error))
    """
    assert host(host_call, code) == ["None", "True"]


def test_over_1024_descriptors_and_a_closed_stdin(host_call):
    code = """
        import resource
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
        held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
        os.close(0)
        child = [sys.executable, "-c", "import os; print(*map(os.get_blocking, range(3)))"]
        for options in ({}, {"stdin": INHERIT}, {"input": "x"}):
            print(call(child, **options).stdout)
    """
    assert host(host_call, code) == ["True"] * 9


@pytest.mark.parametrize(
    "going",
    [
        "start(idle)",
        "start(idle, stdout=File('out', atomic=True))",
        "start(idle | transform(lambda lines: lines))",
        "start(shell('sleep 30 & :') | idle)",
    ],
)
def test_nothing_of_ours_stays_in_the_place_of_a_closed_standard_stream(tmp_path, going):
    """The host may later put a file there, which we would then use, and close."""
    code = f"""
        os.chdir(sys.argv[1])
        idle, report = cmd("sleep", 30), os.dup(1)
        os.closerange(0, 3)
        with {going} as process:
            time.sleep(0.3)
            taken = min(sum(os.path.exists(f"/dev/fd/{{n}}") for n in range(3)) for _ in range(99))
            process.stop_sync()
        os.dup2(report, 1)
        print(taken)
    """
    assert host("", code, tmp_path) == ["0"]


def test_a_host_that_dies_of_sigpipe_survives_our_writes(host_call):
    code = """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        deaf = shell("exec <&-; sleep .1; exit 3")
        print(call(deaf, input=b"x" * 1_000_000, check=False).returncode)
    """
    assert host(host_call, code) == ["3"]


def test_children_inherit_no_other_descriptor():
    code = """
        extra = os.dup2(1, 77)
        print(run_sync(shell("test -e /dev/fd/77"), check=False).returncode)
    """
    assert run_host(code) == ["1"]


def test_a_run_outlives_the_thread_that_started_it():
    jobs = []
    thread = threading.Thread(target=lambda: jobs.append(cuprum.detach(["cat"], stdin=cuprum.PIPE)))
    thread.start()
    thread.join()
    assert jobs[0].request_sync("still here", timeout=10) == "still here"
    jobs[0].close_stdin()
    assert jobs[0].wait_sync().ok


def test_a_fork_in_mid_run_harms_neither_side(host_call):
    code = """
        import warnings
        warnings.simplefilter("error")
        # A live run has a thread, of which Python warns at a fork. From 3.15 that would raise.
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        with start(cmd("cat") | cmd("cat"), stdin=PIPE) as parents:
            to_child, from_parent = os.pipe()
            if (forked := os.fork()) == 0:
                os.close(from_parent)  # So that it ends even if the parent dies.
                print(call(["echo", "child"]).stdout, flush=True)
                os.read(to_child, 1)
                sys.exit()  # This leaves the block, and must not stop the parent's run.
            print(parents.request_sync("parent", timeout=10), flush=True)
            with start(["cat"], stdin=PIPE) as other:
                other.close_stdin()
                assert other.wait_sync(10).ok
            os.write(from_parent, b"x")
            assert os.waitpid(forked, 0)[1] == 0
            parents.close_stdin()
            print(parents.wait_sync(10).outcome.name)
    """
    assert sorted(host(host_call, code)) == ["SUCCEEDED", "child", "parent"]


def test_a_forked_child_does_not_hold_the_input_open():
    code = """
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")  # A live run has a thread.
        job = detach(["cat"], stdin=PIPE)
        wait, release = os.pipe()
        if (forked := os.fork()) == 0:
            os.close(release)
            os.read(wait, 1)
            os._exit(0)
        job.close_stdin()
        print(job.wait_sync(10).ok)
        os.close(release)
        os.waitpid(forked, 0)
    """
    assert run_host(code) == ["True"]


def test_commands_run_at_exit_and_detached_jobs_are_stopped_gracefully():
    code = """
        import atexit
        script = shell("trap 'echo stopped; exit' TERM; sleep 30 & echo up >&2; wait")
        job = detach(script, stdout=INHERIT)
        job.ready_sync(line="up", timeout=10)
        atexit.register(lambda: run_sync(["echo", "last"], stdout=INHERIT))
    """
    with in_time():
        assert run_host(code) == ["last", "stopped"]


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
        jobs[0]._run.tell(WaiterLeft(0))
        for job in jobs:
            with pytest.raises(ZeroDivisionError):
                job.wait_sync(15)
    eventually(lambda: not any(map(alive, pids)))
    finished = [event for event in seen if isinstance(event, cuprum.events.Finished)]
    assert [event.result.outcome for event in finished] == [cuprum.Outcome.FAILED] * 2
    assert cuprum.run_sync(["true"]).ok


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


def test_no_fork_is_warned_of_our_threads():
    code = """
        for _ in range(50):
            run_sync(["true"])
            if os.fork() == 0:
                os._exit(0)
            os.wait()
    """
    assert run_host(code) == []


@linux_only
def test_the_working_directory_may_be_named_by_a_descriptor(tmp_path):
    directory = os.open(tmp_path, os.O_RDONLY)
    try:
        result = cuprum.run_sync(["pwd", "-P"], cwd=f"/proc/self/fd/{directory}")
    finally:
        os.close(directory)
    assert result.stdout == f"{tmp_path.resolve()}\n"
