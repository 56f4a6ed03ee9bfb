"""The programs of ``test_host``."""

import atexit
import errno
import os
import resource
import signal
import sys
import time
import warnings

from cuprum import INHERIT, PIPE, CommandFailed, File, SpawnError, cmd, run_sync, shell, transform

from .tools import entry_point, keep_until_exit


def run_with_ever_more_descriptors(way):
    import anyio  # noqa: F401  (There may be no descriptor to import it with later.)
    import psutil

    from cuprum._system.engines import retire_idle_supervisors

    def open_now():
        return len(os.listdir("/dev/fd"))

    call, target = entry_point(way), shell("echo a") | cmd("cat") | cmd("cat")
    call(target, leftovers="all")
    retire_idle_supervisors()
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


def ignore_sigchld(way):
    call = entry_point(way)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        call(shell("exit 3"), timeout=20)
    except CommandFailed as error:
        print(error.returncode, "SIGCHLD" in str(error))


def open_1100_descriptors_and_close_stdin(way):
    call = entry_point(way)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    for _ in range(1100):
        os.open(os.devnull, os.O_RDONLY)
    os.close(0)
    child = [sys.executable, "-c", "import os; print(*map(os.get_blocking, range(3)))"]
    for options in ({}, {"stdin": INHERIT}, {"input": "x"}):
        print(call(child, **options).stdout)


def close_the_standard_streams(going):
    from cuprum import start

    idle, report = cmd("sleep", 30), os.dup(1)
    starts = {
        "plain": lambda: start(idle),
        "atomic file": lambda: start(idle, stdout=File("out", atomic=True)),
        "transform": lambda: start(idle | transform(lambda lines: lines)),
        "leftover": lambda: start(shell("sleep 30 & :") | idle),
    }
    os.closerange(0, 3)
    with starts[going]() as process:
        time.sleep(0.3)
        taken = min(sum(os.path.exists(f"/dev/fd/{n}") for n in range(3)) for _ in range(99))
        process.stop_sync()
    os.dup2(report, 1)
    print(taken)


def write_to_a_closed_pipe_with_sigpipe_fatal(way):
    call = entry_point(way)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    deaf = shell("exec <&-; sleep .1; exit 3")
    print(call(deaf, input=b"x" * 1_000_000, check=False).returncode)


def offer_an_inheritable_descriptor():
    os.dup2(1, 77)
    print(run_sync(shell("test -e /dev/fd/77"), check=False).returncode)


def fork_in_mid_run(way):
    from cuprum import start

    call = entry_point(way)
    warnings.simplefilter("error")
    # A live run has a thread, of which Python warns at a fork. From 3.15 that would raise.
    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    with start(cmd("cat") | cmd("cat"), stdin=PIPE) as parents:
        keep_until_exit(parents)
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


def end_an_input_while_a_forked_child_lives():
    from cuprum import detach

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


def exit_with_a_detached_job_and_a_last_command():
    from cuprum import detach

    script = shell("trap 'echo stopped; exit' TERM; sleep 30 & echo up >&2; wait")
    job = keep_until_exit(detach(script, stdout=INHERIT))
    job.ready_sync(line="up", timeout=10)
    atexit.register(lambda: run_sync(["echo", "last"], stdout=INHERIT))


def fork_after_each_run():
    for _ in range(50):
        run_sync(["true"])
        if os.fork() == 0:
            os._exit(0)
        os.wait()
