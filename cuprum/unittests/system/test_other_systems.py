"""What macOS and the BSDs do differently, as far as it can be imitated here."""

import errno
import os
import select
import signal
import subprocess
import time
from contextlib import ExitStack
from functools import wraps
from types import SimpleNamespace

import psutil
import pytest

import cuprum
from cuprum import as_file, cmd, run_sync, shell
from cuprum._engine.plan import Environment
from cuprum._host import native
from cuprum._system import engines, processes
from cuprum._system.posix import pipes, poller
from cuprum._system.windows.programs import locate
from cuprum.unittests import portable
from cuprum.unittests.support import GENEROUS, alive, eventually, program, started


@pytest.fixture(autouse=True)
def _without_linux(monkeypatch):
    portable.switch_off(monkeypatch)
    yield
    engines.retire_idle_supervisors()


def set_the_clock(monkeypatch, seconds):
    """On macOS, psutil then shifts the start of every process, old or new."""

    @wraps(psutil.Process.create_time)
    def create_time(process, real=psutil.Process.create_time):
        return real(process) + seconds

    monkeypatch.setattr(psutil.Process, "create_time", create_time)


@pytest.mark.parametrize("seconds", [3600, -3600])
def test_an_unmarked_job_is_found_after_the_clock_was_set(run, monkeypatch, seconds):
    set_the_clock(monkeypatch, seconds)
    result = run(shell("env -i sh -c 'echo $$; exec sleep 30' & sleep 0.2"), leftovers="group")
    assert result.leftovers and not any(map(alive, result.leftovers))


def test_a_process_stays_the_same_one_when_the_clock_is_set(monkeypatch):
    before = processes.machine.entry(os.getpid()).started
    set_the_clock(monkeypatch, 3600.25)
    assert processes.machine.entry(os.getpid()).started == before


def test_the_watcher_knows_a_stage_although_only_the_host_saw_the_clock_set():
    with started(program("system/clock_was_set"), stdin=subprocess.PIPE) as host:
        pid, spawned_at = host.stdout.readline().split()
        assert 0 <= float(spawned_at) - processes.machine.entry(int(pid)).started < GENEROUS
        host.communicate()


def test_a_job_with_a_group_of_its_own_is_found(run):
    result = run(["bash", "-c", "set -m; sleep 30 >/dev/null 2>&1 & echo $!"], leftovers="group")
    assert result.leftovers == (int(result.stdout),) and not alive(result.stdout)


def test_a_search_sleeps_for_no_process_that_hides_its_environment(monkeypatch):
    """Apple's programs show an empty one, and psutil calls them running while they sleep."""
    sleeps = []
    with ExitStack() as stack:
        pids = [stack.enter_context(started(["/bin/sleep", "30"], env={})).pid for _ in range(3)]
        eventually(lambda: all(psutil.Process(pid).cmdline() for pid in pids))
        with monkeypatch.context() as patch:
            patch.setattr(psutil.Process, "status", lambda process: psutil.STATUS_RUNNING)
            patch.setattr(native.time, "sleep", sleeps.append)
            assert [processes.machine.marks(pid) for pid in pids] == [[]] * 3
    assert sleeps == []


def test_a_process_in_the_middle_of_exec_is_still_waited_for(monkeypatch):
    environments, argvs = iter([{}, {}, {"CUPRUM_RUNS": "a b"}]), iter([[], ["new"]])
    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, "status", lambda process: psutil.STATUS_RUNNING)
        patch.setattr(psutil.Process, "environ", lambda process: next(environments))
        patch.setattr(psutil.Process, "cmdline", lambda process: next(argvs))
        assert processes.machine.marks(os.getpid()) == ["a", "b"]


class FreeBsdKqueue:
    """As kqueue(2) has it, an event is known by its descriptor and its filter together. FreeBSD
    also drops the event of a pipe whose reader has gone, and refuses to add one."""

    def __init__(self):
        self.events, self.close, self.fileno, self.errors = set(), bool, lambda: 3, []

    def control(self, changes, most, seconds):
        for ident, kind, flags in changes or ():
            (self.events.add if flags == 1 else self.events.remove)((ident, kind))
            if kind == -2 and not pipes.has_reader(ident):
                self.events.discard((ident, kind))
                self.errors.append(errno.EPIPE if flags == 1 else errno.ENOENT)
                raise OSError(self.errors[-1], "as on FreeBSD")
        wanted = [[ident for ident, kind in self.events if kind == each] for each in (-1, -2)]
        reads, writes, _ = select.select(*wanted, [], seconds)
        return [SimpleNamespace(ident=ident, filter=0) for ident in reads + writes][:most]


def kqueue_module(queue):
    names = {"KQ_FILTER_READ": -1, "KQ_FILTER_WRITE": -2, "KQ_EV_ADD": 1, "KQ_EV_DELETE": 2}
    return SimpleNamespace(kqueue=lambda: queue, kevent=lambda *fields: fields, **names)


def test_runs_on_a_kqueue(monkeypatch):
    queue = FreeBsdKqueue()
    monkeypatch.setattr(poller, "_new_queue", lambda: (poller._Kqueue(kqueue_module(queue)), 1e9))
    data = "x" * 10**6
    assert run_sync(["cat"], input=data, timeout=GENEROUS).stdout == data
    assert run_sync(shell("head -c1; sleep 0.2"), input=data, timeout=GENEROUS).stdout == "x"
    assert errno.ENOENT in queue.errors


def test_a_pipe_that_kqueue_refuses_for_lack_of_a_reader_is_ready_at_once():
    read_end, write_end = os.pipe()
    os.close(read_end)
    queue, began = poller._Kqueue(kqueue_module(FreeBsdKqueue())), time.monotonic()
    queue.register(write_end, select.POLLOUT)
    assert [end for end, _ in queue.poll(2 * GENEROUS)] == [write_end]
    queue.unregister(write_end)
    assert queue.poll(0) == [] and time.monotonic() - began < GENEROUS
    os.close(write_end)


def test_as_file_says_so_if_dev_fd_has_only_the_standard_streams(run, monkeypatch):
    def access(path, mode, real=os.access):
        return not str(path).startswith(("/dev/fd/", "/proc/self/fd")) and real(path, mode)

    monkeypatch.setattr(os, "access", access)
    with pytest.raises(cuprum.SpawnError, match="fdescfs"):
        run(cmd("cat", as_file("data")))


@pytest.fixture
def openbsd(monkeypatch):
    def within_our_session(call):
        def restricted(pid, getsid=os.getsid):
            if getsid(pid) != getsid(0):
                raise PermissionError(errno.EPERM, "as on OpenBSD")
            return call(pid)

        return restricted

    calls = {name: within_our_session(getattr(os, name)) for name in ("getpgid", "getsid")}
    for name, call in calls.items():
        monkeypatch.setattr(os, name, call)


def test_a_job_is_stopped_where_its_session_cannot_be_seen(run, openbsd):
    result = run(shell("sleep 30 >/dev/null 2>&1 & echo $!"), leftovers="group")
    assert result.leftovers == (int(result.stdout),) and not alive(result.stdout)


def test_a_daemon_of_a_run_on_the_terminal_is_still_left_there(openbsd):
    script = "setsid sh -c 'echo $$; exec sleep 30 >&- 2>&-' | cat & sleep 0.3"
    daemon = int(run_sync(shell(script), terminal=True, stdout=cuprum.CAPTURE).stdout)
    assert alive(daemon)
    os.kill(daemon, signal.SIGKILL)


def test_on_windows_only_what_can_be_started_is_picked(tmp_path, monkeypatch):
    monkeypatch.setattr("cuprum._system.windows.programs.ntpath", os.path)
    for name in ("a/tool.js", "a/python3.12", "a/odd.bin", "b/tool.exe", "b/python3.12.exe"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    env = Environment(False, {"PATH": f"{tmp_path}/a;{tmp_path}/b", "PATHEXT": ".JS;.EXE"})
    found = [locate(name, env) for name in ("tool", "tool.exe", "python3.12", "odd.bin")]
    wanted = ["b/tool.exe", "b/tool.exe", "b/python3.12.exe", "a/odd.bin"]
    assert found == [f"{tmp_path}/{name}" for name in wanted]
