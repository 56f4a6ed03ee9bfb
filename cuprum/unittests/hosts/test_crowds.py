"""A run among many: on a crowded event loop, and on a crowded host."""

import subprocess
import threading
import time
from contextlib import ExitStack

import anyio
import pytest

from cuprum import LimitExceeded, Limits, TimeoutExpired, run, shell, start
from cuprum._system import processes
from cuprum._system.engines import current_engine
from cuprum._system.posix.system import PosixSystem
from cuprum.unittests.support import GENEROUS, eventually, linux_only, on_loop, tuned_only


@pytest.fixture
def slow_launches(monkeypatch):
    """The order in which runs are launched. Each takes 3 ms, however busy the machine is."""
    from cuprum._run import awaiting
    from cuprum._run.launcher import Launcher

    def register(self, real=Launcher.register):
        if not self.is_registered:
            launched.append(self.planned.request.settings.label)
        return real(self)

    launched, clock = [], type("time", (), {"monotonic": lambda: len(launched) * 0.003})
    monkeypatch.setattr(Launcher, "register", register)
    monkeypatch.setattr(awaiting, "native", type("native", (), {"time": clock}))
    return launched


def test_the_loop_turns_between_launches_and_a_short_timeout_goes_first(loop, slow_launches):
    async def call(label, timeout):
        await run(["true"], label=label, timeout=timeout)

    async def main():
        async with anyio.create_task_group() as tasks:
            for number in range(40):
                tasks.start_soon(call, str(number), 100)
            tasks.start_soon(call, "urgent", 99)
            while len(slow_launches) < 41:
                seen.add(len(slow_launches))
                await anyio.lowlevel.checkpoint()

    seen = set()
    on_loop(loop, main)
    assert len(seen) > 10 and slow_launches.index("urgent") < 12


def test_a_call_that_is_cancelled_in_the_queue_starts_nothing_and_blocks_nobody(
    loop, slow_launches
):
    async def call(number):
        with scopes[number]:
            await run(["true"], label=str(number))
            finished.append(number)

    async def main():
        scopes.extend(anyio.CancelScope() for _ in range(30))
        async with anyio.create_task_group() as tasks:
            for number in range(30):
                tasks.start_soon(call, number)
            while len(slow_launches) < 8:
                await anyio.lowlevel.checkpoint()
            cancelled.extend(n for n in range(0, 30, 2) if str(n) not in slow_launches)
            for number in cancelled:
                scopes[number].cancel()

    scopes, cancelled, finished = [], [], []
    on_loop(loop, main)
    assert len(cancelled) > 2 and sorted(finished + cancelled) == list(range(30))
    assert sorted(map(int, slow_launches)) == sorted(finished)


@linux_only
def test_a_stranger_is_read_once_and_a_later_daemon_still_counts(monkeypatch):
    if not hasattr(processes.machine, "_recent"):
        pytest.skip("only Linux's own table remembers start times")

    def entry(pid, real=processes.machine.entry):
        read.append(pid)
        return real(pid)

    read, script = [], shell("read go; (setsid sleep 30 &); (setsid sleep 30 &); read more")
    with ExitStack() as stack, pytest.raises(LimitExceeded):
        with start(script, stdin=subprocess.PIPE, limits=Limits(processes=2)) as process:
            stranger = stack.enter_context(subprocess.Popen(["sleep", "30"]))
            stack.callback(stranger.kill)
            monkeypatch.setattr(processes.machine, "entry", entry)
            eventually(lambda: read.count(process.pid) > 5)
            assert read.count(stranger.pid) <= 1
            process.send_sync("\n")
            process.wait_sync(30)


@linux_only
@tuned_only
def test_a_search_does_not_read_the_stages_of_other_runs(monkeypatch):
    def entry(pid, real=processes.machine.entry):
        read.append(pid)
        return real(pid)

    read = []
    with start(shell("setsid sleep 30 & echo $!; wait")) as first, start(["sleep", 30]) as second:
        daemon = int(next(first.lines()))
        monkeypatch.setattr(processes.machine, "entry", entry)
        first.stop_sync()
        assert daemon in read and second.pid not in read


@pytest.mark.parametrize("stall", [0, 1.5])
def test_a_slow_search_is_waited_for_only_if_the_supervisor_itself_was_late(monkeypatch, stall):
    """This is what thousands of timeouts at once look like, on a busy machine."""

    def search(queries, real=PosixSystem.search):
        if any(query.measurement is None for query in queries):
            released.wait(0.5 if stall else GENEROUS)
        return real(queries)

    released = threading.Event()
    monkeypatch.setattr(PosixSystem, "search", staticmethod(search))
    with start(["sleep", 30], timeout=0.2, grace=0.05, drain=0.05) as process:
        current_engine().loop_for_new_run().post(lambda: time.sleep(stall))
        with pytest.raises(TimeoutExpired) as caught:
            process.wait_sync()
    released.set()
    assert caught.value.result.search_failed == (not stall)
