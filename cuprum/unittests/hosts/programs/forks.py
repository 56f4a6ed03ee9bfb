"""The programs of ``test_forks``."""

import os
import signal
import sys
import threading
import time

from cuprum import PIPE, run, run_sync, scope, shell

from .before_import import once_in_the_next_child
from .tools import DAEMON, GENEROUS, alive, entry_point, eventually, keep_until_exit, timed_out


def start_six_ptys_together(way, rounds):
    six = _six_in_threads() if way == "blocking" else _six_in_tasks()
    sys.setswitchinterval(1e-5)
    for _ in range(rounds):
        print(*(result.ok for result in six()))
        time.sleep(0.25)  # Long enough for an idle supervisor to retire.


def _six_in_threads():
    from concurrent.futures import ThreadPoolExecutor

    def one(_):
        together.wait()
        return run_sync(["true"], pty=True)

    pool, together = ThreadPoolExecutor(6), threading.Barrier(6)
    return lambda: list(pool.map(one, range(6)))


def _six_in_tasks():
    import asyncio

    async def gathered():
        return await asyncio.gather(*(run(["true"], pty=True) for _ in range(6)))

    return lambda: asyncio.run(gathered())


def fork_during_a_run(way, wrapper):
    def fork_once(line):
        if line == "up":
            if (forked := os.fork()) == 0:
                os._exit(0)
            os.waitpid(forked, 0)
            run_sync(["true"])  # Any thread that the fork ended is quite gone after this.
            os.write(ours, b"lived\n")

    call = entry_point(way)
    theirs, ours = os.pipe()
    child = [*wrapper, "sh", "-c", "echo up; head -n 1"]
    print(call(child, stdin=theirs, on_line=fork_once, timeout=GENEROUS).stdout)


def fork_from_c(way, earlier_run):
    import ctypes

    import psutil

    from cuprum import detach

    def others_are_asleep():
        others = {each.id for each in psutil.Process().threads()} - {os.getpid()}
        try:
            return all(psutil.Process(each).status() == "sleeping" for each in others)
        except psutil.NoSuchProcess:
            return False

    call, fork = entry_point(way), ctypes.PyDLL(None).fork
    job = keep_until_exit(detach(["cat"], stdin=PIPE)) if earlier_run == "live" else None
    call(["true"])
    # Python itself does not survive such a fork while another thread is asking for the GIL.
    for _ in range(3):
        time.sleep(0.01)
        eventually(lambda: sys.platform != "linux" or others_are_asleep())

    if (forked := fork()) == 0:
        try:
            signal.alarm(2 * GENEROUS)
            print(call(shell("exit 3"), check=False, timeout=GENEROUS).returncode)
            print(alive(timed_out(call, DAEMON + "; sleep 30").stdout), flush=True)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(forked, 0)[1])
    assert code == 0, f"the forked child ended with {code}"
    if job:
        assert job.request_sync("still here", timeout=GENEROUS) == "still here"
    print(call(["echo", "parent"], timeout=GENEROUS).stdout)


def run_between_a_ptys_fork_and_its_exec():
    def count():
        os.write(1, b"%d threads " % len(os.listdir("/proc/self/task")))

    os.register_at_fork(after_in_child=count)
    once_in_the_next_child.append(lambda: os.write(1, run_sync(["echo", "nested"]).stdout_bytes))
    waits = [sys.executable, "-c", "import os; os.wait()"]
    print(run_sync(waits, pty=True, check=False).stdout)


def interrupt_a_spawn_before_its_exec():
    """The fork hook holds the child before its exec, and interrupts the host, which awaits that."""

    def handler(number, frame):
        if os.getpid() == host:
            raise KeyboardInterrupt
        os.write(out, b"handled-in-the-child ")

    def hold():
        time.sleep(0.2)
        os.kill(host, signal.SIGINT)
        time.sleep(30)

    host, out, events = os.getpid(), os.dup(1), []
    signal.signal(signal.SIGINT, handler)
    os.register_at_fork(after_in_child=hold)
    try:
        with scope(observe=events.append):
            run_sync(["sleep", "30"], pty=True, grace=0.1)
    except KeyboardInterrupt:
        print(events[-1].result.stages[0].returncode)
    else:
        raise AssertionError("it was not interrupted")


def fork_into_a_new_pid_namespace():
    import ctypes

    from cuprum import detach

    CLONE_NEWPID = 0x20000000
    keep_until_exit(detach(["cat"], stdin=PIPE))
    assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
        signal.alarm(GENEROUS)
        print(os.getpid(), run_sync(["echo", "inside"]).stdout, flush=True)
        os._exit(0)
    print(os.getpid(), os.waitpid(child, 0)[1], flush=True)
    os._exit(0)


def lose_a_childs_pid(reaches_exec_after):
    from cuprum._core import reducer
    from cuprum._system.posix import spawn

    def lose_the_pid(self, *descriptors):
        if not (pid := os.fork()):
            time.sleep(reaches_exec_after)
            os.execvpe("sleep", ["sleep", "30"], self._stage.env.as_dict())
        pids.append(pid)
        raise KeyboardInterrupt

    pids = []
    reducer.TIME_TO_EXEC *= 25  # The machine may be busy.
    spawn.Spawn.start = lose_the_pid
    try:
        run_sync(["sleep", 30])
    except KeyboardInterrupt:
        print(not alive(pids[0]))
