"""The host forks, or we do for a pseudo-terminal, while other things are going on."""

import sys

import pytest

from cuprum.unittests.hosts.second_interpreter import in_host, own_pid_namespace, permitted
from cuprum.unittests.support import linux_only, sizes, started

SIX_AT_ONCE = {
    "blocking": """
        from concurrent.futures import ThreadPoolExecutor
        pool, together = ThreadPoolExecutor(6), threading.Barrier(6)

        def one(_):
            together.wait()
            return run_sync(["true"], pty=True)

        def six():
            return list(pool.map(one, range(6)))
    """,
    "async": """
        async def gathered():
            return await asyncio.gather(*(run(["true"], pty=True) for _ in range(6)))

        def six():
            return asyncio.run(gathered())
    """,
}


@pytest.mark.parametrize("way", SIX_AT_ONCE)
@sizes("rounds", 3, 10)
def test_ptys_that_start_together_after_a_rest_never_hang(way, rounds):
    code = """
        sys.setswitchinterval(1e-5)
        for _ in range(int(sys.argv[1])):
            print(*(result.ok for result in six()))
            time.sleep(0.25)  # Long enough for an idle supervisor to retire.
    """
    spin = [sys.executable, "-S", "-c", "import signal\nsignal.alarm(60)\nwhile True: pass"]
    with started(spin), started(spin):
        assert in_host(SIX_AT_ONCE[way], code, args=[rounds]) == ["True"] * 6 * rounds


@linux_only
def test_a_child_that_asked_to_die_with_its_parent_lives_through_a_fork(host_call):
    code = """
        theirs, ours = os.pipe()

        def fork_once(line):
            if line == "up":
                if (forked := os.fork()) == 0:
                    os._exit(0)
                os.waitpid(forked, 0)
                run_sync(["true"])  # Any thread that the fork ended is quite gone after this.
                os.write(ours, b"lived\\n")

        child = [*sys.argv[1:], "sh", "-c", "echo up; head -n 1"]
        print(call(child, stdin=theirs, on_line=fork_once, timeout=GENEROUS).stdout)
    """
    wrapper = permitted("setpriv", "--pdeathsig", "KILL")
    assert in_host(host_call, code, args=wrapper) == ["up", "lived"]


@pytest.mark.parametrize("earlier_run", ["ended", "live"])
def test_a_child_forked_from_c_with_no_hooks_can_run_commands(host_call, earlier_run):
    code = """
        import ctypes, psutil
        fork = ctypes.PyDLL(None).fork
        job = detach(["cat"], stdin=PIPE) if sys.argv[1] == "live" else None
        call(["true"])
        # Python itself does not survive such a fork while another thread is asking for the GIL.
        def others_are_asleep():
            others = {each.id for each in psutil.Process().threads()} - {os.getpid()}
            try:
                return all(psutil.Process(each).status() == "sleeping" for each in others)
            except psutil.NoSuchProcess:
                return False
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
    """
    assert in_host(host_call, code, args=[earlier_run]) == ["3", "False", "parent"]


@linux_only
def test_a_run_between_a_ptys_fork_and_its_exec_leaves_the_program_no_thread_and_no_child():
    # This hook stands in for a signal handler, which Python 3.13 and later may run even earlier.
    early = """
        hooks = []
        os.register_at_fork(after_in_child=lambda: hooks and hooks.pop()())
    """
    code = """
        def count():
            os.write(1, b"%d threads " % len(os.listdir("/proc/self/task")))

        os.register_at_fork(after_in_child=count)
        hooks.append(lambda: os.write(1, run_sync(["echo", "nested"]).stdout_bytes))
        waits = [sys.executable, "-c", "import os; os.wait()"]
        print(run_sync(waits, pty=True, check=False).stdout)
    """
    words = in_host(code, before_import=early)
    assert words[:3] == ["nested", "1", "threads"] and "No child processes" in " ".join(words)


# The fork hook holds the child before its exec, and interrupts the host, which is waiting for that.
INTERRUPTED_BEFORE_EXEC = """
    host, pause, events = os.getpid(), float(sys.argv[1]), []
    out = os.dup(1)

    def handler(number, frame):
        if os.getpid() == host:
            raise KeyboardInterrupt
        os.write(out, b"handled-in-the-child ")

    def hold():
        time.sleep(0.2)
        os.kill(host, signal.SIGINT)
        time.sleep(pause)

    def interrupted_stage(**options):
        signal.signal(signal.SIGINT, handler)
        os.register_at_fork(after_in_child=hold)
        try:
            with scope(observe=events.append):
                run_sync(["sleep", "30"], pty=True, **options)
        except KeyboardInterrupt:
            return events[-1].result.stages[0]
"""


def test_an_interrupted_spawn_that_never_reaches_its_exec_is_killed():
    code = "print(interrupted_stage(grace=0.1).returncode)"
    assert in_host(INTERRUPTED_BEFORE_EXEC, code, args=["30"])[-1] == "-9"


@linux_only
@pytest.mark.permissions
def test_a_forked_child_that_has_its_parents_pid_in_a_new_namespace_can_run_commands():
    code = """
        import ctypes
        CLONE_NEWPID = 0x20000000
        live = detach(["cat"], stdin=PIPE)
        assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
            signal.alarm(GENEROUS)
            print(os.getpid(), run_sync(["echo", "inside"]).stdout, flush=True)
            os._exit(0)
        print(os.getpid(), os.waitpid(child, 0)[1], flush=True)
        os._exit(0)
    """
    assert in_host(code, under=own_pid_namespace()) == ["1", "inside", "1", "0"]


@pytest.mark.parametrize("reaches_exec_after", [0, 0.02])
def test_a_child_whose_pid_was_lost_is_found_by_its_mark(reaches_exec_after):
    """A signal that comes during a fork is handled before ``Popen`` has stored the pid."""
    code = """
        from cuprum._core import reducer
        from cuprum._system.posix import spawn
        pids, reducer.TIME_TO_EXEC = [], 25 * reducer.TIME_TO_EXEC  # The machine may be busy.

        def lose_the_pid(self, *descriptors):
            if not (pid := os.fork()):
                time.sleep(float(sys.argv[1]))
                os.execvpe("sleep", ["sleep", "30"], self._stage.env.as_dict())
            pids.append(pid)
            raise KeyboardInterrupt

        spawn.Spawn.start = lose_the_pid
        try:
            run_sync(["sleep", 30])
        except KeyboardInterrupt:
            print(not alive(pids[0]))
    """
    assert in_host(code, args=[str(reaches_exec_after)]) == ["True"]
