"""Live processes. Most tests run as blocking code and on two event loops, through one adapter."""

import asyncio
import gc
import queue
import signal
import socket
import threading
import time
import weakref

import anyio
import pytest

import cuprum
from cuprum import (
    PIPE,
    CommandFailed,
    Desynchronized,
    Outcome,
    OutputLimitExceeded,
    TimeoutExpired,
    cmd,
    shell,
    start,
)
from cuprum._live import start as starting
from cuprum._run import awaiting
from cuprum.events import Started
from cuprum.testing import Script
from cuprum.unittests.live.ways import collect, each_way, free_port
from cuprum.unittests.support import alive, eventually, eventually_async, in_time, python

MIB = 1 << 20


@each_way
async def test_breaking_out_stops_the_tree(start):
    async with start(shell("setsid sleep 30 & echo $!; yes") | cmd("cat")) as process:
        async for daemon in process.lines():  # noqa: B007
            break
    assert not any(map(alive, [daemon, *process.pids])) and process.pid == process.pids[1]
    result = await process.stop()
    assert result.outcome is Outcome.STOPPED and result is await process.stop()


@each_way
async def test_an_exception_in_the_block_comes_out_as_it_is(start):
    with in_time(), pytest.raises(LookupError):
        async with start(["sleep", 30]) as process:
            raise LookupError
    assert not alive(process.pid)


@each_way
async def test_an_error_is_raised_once_by_whoever_meets_it_first(start):
    lines = []
    async with start(shell("echo a; exit 3")) as process:
        with pytest.raises(CommandFailed):
            async for line in process.lines():
                lines.append(line)
    assert lines == ["a"]
    with pytest.raises(CommandFailed):
        async with start(shell("exit 3")) as process:
            eventually(lambda: not alive(process.pid))
    async with start(shell("exit 3"), check=False) as process:
        assert (await process.wait()).returncode == 3
    with pytest.raises(cuprum.ProgramNotFound):
        async with start(["no-such-program"]):
            pytest.fail("the block must not run")


@each_way
async def test_a_busy_caller_still_has_its_deadline_kept(start):
    with pytest.raises(TimeoutExpired):
        async with start(["sleep", 30], timeout=0.1) as process:
            eventually(lambda: not alive(process.pid))


@each_way
async def test_a_line_of_ten_megabytes_with_no_ending(start):
    async with start(python("print('é' * 5_000_000, end='')", env={"PYTHONUTF8": 1})) as process:
        assert await collect(process.lines()) == ["é" * 5_000_000]


@each_way
async def test_a_line_past_max_output(start):
    async with start(shell("echo short; cat /dev/zero"), max_output=MIB, timeout=30) as process:
        lines = aiter(process.lines())
        assert await anext(lines) == "short"
        with pytest.raises(OutputLimitExceeded, match="line longer than max_output"):
            await anext(lines)


@each_way
async def test_every_line_arrives_long_after_the_child_has_exited(start):
    async with start(["seq", 170_000], drain=0.01) as process:
        lines = aiter(process.lines())
        assert await anext(lines) == "1"
        eventually(lambda: not alive(process.pid))
        time.sleep(0.05)
        assert await collect(lines) == [str(n) for n in range(2, 170_001)]


@each_way
async def test_a_prompt_reader_gets_all_of_a_flood(start):
    for _ in range(3):
        async with start(["head", "-c", 100 * MIB, "/dev/zero"]) as process:
            assert sum([len(chunk) async for chunk in process.chunks()]) == 100 * MIB
            assert 128 << 10 <= len((await process.wait()).stdout_bytes) < 8 * MIB


@each_way
async def test_a_slow_reader_holds_the_child_back(start, cuprum_world):
    cuprum_world.on("flood", script=Script().out(b"x" * 40 * MIB))
    async with start(["flood"]) as process:
        chunks = process.chunks()
        assert await process.wait(3600) is None
        assert sum(map(len, await collect(chunks))) == 40 * MIB


@each_way
async def test_with_no_reader_the_child_is_held_once_and_runs_on(start, cuprum_world):
    flood = (b"x" * 1023 + b"\n") * 20 * 1024
    server = Script().out(flood).out(flood + b"ne").sleep(10).out("w\n")
    cuprum_world.on("server", script=server)
    async with start(["server"]) as process:
        await process.wait(5)
        with pytest.raises(OutputLimitExceeded, match="from_now=True"):
            process.lines()
        assert await collect(process.lines(from_now=True)) == ["new"]
    assert cuprum_world.now == 11


def test_a_reader_that_was_left_holds_nothing_up():
    with start(["seq", 1_000_000]) as process:
        for line in process.lines():
            if line == "5":
                break
        assert process.wait_sync(30).ok
        assert list(process.lines()) == [str(n) for n in range(6, 1_000_001)]


@each_way
async def test_streams(start, cuprum_world):
    cuprum_world.on("x", script=Script().out("a").sleep(1).err("1\n").sleep(1).out("b\n"))
    async with start(["x"]) as process:
        assert await collect(process.lines("both")) == ["1", "ab"]
    async with start(["x"], stdout=cuprum.DEVNULL) as process:
        with pytest.raises(ValueError, match="not captured"):
            process.lines()
        assert await collect(process.chunks("stderr")) == [b"1\n"]


@each_way
async def test_ready_takes_nothing_from_readers(start):
    port = free_port()
    server = Script().out("first\n").err(f"on {port}\n").sleep(0.1).listen(port).out(">>> ").hang()
    async with start(server.command()) as process:
        match = await process.ready(line=r"on (\d+)", port=port, timeout=30)
        socket.create_connection(("127.0.0.1", int(match[1]))).close()
        assert await process.ready(line=">>> $", timeout=30)
        assert await anext(aiter(process.lines())) == "first"


@each_way
async def test_ready_on_a_server_that_crashed(start):
    for code, wanted in ((1, {"line": "up"}), (0, {"port": free_port()})):
        async with start(shell(f"echo no database >&2; exit {code}")) as process:
            with (
                in_time(),
                pytest.raises(cuprum.CuprumError, match=r"stderr \| no database") as caught,
            ):
                await process.ready(timeout=60, **wanted)
            assert not isinstance(caught.value, TimeoutError)


@each_way
async def test_ready_times_out_and_the_run_goes_on(start, cuprum_world):
    server = Script().out("port 80").sleep(0.01).out("80\n").sleep(100).listen(8080).hang()
    async with start(server.command()) as process:
        assert (await process.ready(line=r"port \d+", timeout=1))[0] == "port 8080"
        for wanted in ({"line": "never"}, {"port": 8080}):
            with pytest.raises(TimeoutError, match="within 10s, and is still running") as caught:
                await process.ready(timeout=10, **wanted)
            assert isinstance(caught.value, cuprum.CuprumError)
        await process.ready(port=8080, timeout=100)


@each_way
async def test_requests(start):
    async with start(shell("echo banner; cat"), stdin=PIPE) as process:
        await process.ready(line="banner", timeout=30)
        for line in ("one", "", "é" * 30 * MIB):
            assert await process.request(line, timeout=30) == line
        with pytest.raises(ValueError, match="line break"):
            await process.request("a\nb", timeout=30)
        await process.send(b"last")
        process.close_stdin()
        assert await collect(process.lines()) == ["last"]
        with pytest.raises(BrokenPipeError):
            await process.send("more")


@each_way
async def test_a_child_that_stops_reading_blocks_nothing(start):
    for call in ("send", "request"):
        async with start(["sleep", 30], stdin=PIPE) as process:
            with in_time(), pytest.raises(TimeoutError):
                await getattr(process, call)("x" * MIB, timeout=0.05)
            assert await process.wait(0) is None


@each_way
async def test_no_request_gets_the_reply_to_an_earlier_one(start, cuprum_world):
    async with start(Script().sleep(10).copy_stdin().command(), stdin=PIPE) as process:
        with pytest.raises(TimeoutError):
            await process.request("first", timeout=1)
        with pytest.raises(Desynchronized):
            await process.request("second", timeout=100)


@each_way
async def test_half_a_reply_from_a_dying_child_is_no_reply(start):
    async with start(shell("read x; printf half; exit 1"), stdin=PIPE) as process:
        with pytest.raises(CommandFailed):
            await process.request("question", timeout=30)


def test_concurrent_and_cancelled_requests(loop):
    async def ask(process, number):
        assert await process.request(str(number), timeout=30) == str(number)

    async def main():
        async with start(["cat"], stdin=PIPE) as process, anyio.create_task_group() as group:
            for number in range(30):
                group.start_soon(ask, process, number)
        async with start(["sleep", 30], stdin=PIPE) as process:
            with anyio.move_on_after(0.05):
                await process.request("x", timeout=30)
            with pytest.raises(Desynchronized):
                await process.request("y", timeout=30)

    loop(main)


def test_a_cancelled_block_gets_its_whole_grace(loop, seen):
    async def main():
        with anyio.CancelScope() as scope:
            script = "trap 'sleep .1; echo tidied; exit' TERM; (echo up; exec sleep 30) & wait"
            async with start(shell(script), grace=20) as process:
                await process.ready(line="up", timeout=30)
                scope.cancel()
                await process.wait()

    loop(main)
    assert (seen[-1].result.outcome, seen[-1].result.stdout) == (Outcome.CANCELLED, "up\ntidied\n")


@each_way
async def test_signal(start):
    script = "trap 'echo reloaded' HUP; echo up; for i in $(seq 600); do sleep .05; done"
    async with start(shell(script)) as process:
        await process.ready(line="up", timeout=30)
        process.signal(signal.SIGHUP)
        assert await process.ready(line="reloaded", timeout=30)
    process.signal(signal.SIGHUP)


def test_a_detached_job_whose_waiter_gave_up_is_late_and_not_failed(seen, caplog):
    job = cuprum.detach(["cat"], stdin=PIPE)
    assert job.wait_sync(0.01) is None
    job.close_stdin()
    eventually(lambda: seen and hasattr(seen[-1], "result"))
    assert job.wait_sync().ok and job.wait_sync().late and "completed late" in caplog.text


def test_a_detached_job_that_nobody_waits_for_commits_its_file(tmp_path):
    cuprum.detach(["echo", "x"], stdout=cuprum.File(tmp_path / "out", atomic=True))
    assert eventually((tmp_path / "out").exists)


def test_callbacks_run_in_one_thread_whether_or_not_anybody_waits():
    threads = []
    with start(
        ["cat"], stdin=PIPE, on_line=lambda _: threads.append(threading.current_thread())
    ) as cat:
        cat.send_sync("nobody waits\n")
        eventually(lambda: threads)
        cat.send_sync("the caller waits\n")
        cat.close_stdin()
        cat.wait_sync()
    assert len(threads) == 2 and threads[0] is threads[1] is not threading.current_thread()


@pytest.mark.asyncio
async def test_callbacks_of_an_async_block_run_on_its_loop():
    loops = []
    async with start(
        shell("echo a; sleep 30"), on_line=lambda _: loops.append(asyncio.get_running_loop())
    ):
        assert await eventually_async(lambda: loops) == [asyncio.get_running_loop()]


def test_a_callback_may_stop_its_own_process():
    with (
        in_time(),
        start(shell("echo a; sleep 30"), on_line=lambda _: process.stop_sync()) as process,
    ):
        assert process.wait_sync().outcome is Outcome.STOPPED


def test_an_input_iterator_may_wait_for_the_reader():
    questions = queue.SimpleQueue()
    questions.put("1\n")
    with start(["cat"], input=iter(questions.get, None), timeout=30) as process:
        for line in process.lines():
            questions.put(None if line == "3" else f"{int(line) + 1}\n")
    assert process.wait_sync().stdout == "1\n2\n3\n"


def test_a_conversation_through_a_pseudo_terminal():
    script = "test -t 0 && while read x </dev/tty; do echo got $x; done"
    with start(shell(script), pty=True, stdin=PIPE) as process:
        assert process.request_sync("it", timeout=30) == "got it"


def test_send_needs_a_pipe():
    with start(["sleep", 30]) as process, pytest.raises(ValueError, match="stdin=PIPE"):
        process.send_sync("x")


def test_a_finished_process_is_not_kept_until_the_interpreter_exits():
    with start(["true"]) as process:
        process.wait_sync()
    forgotten = weakref.ref(process)
    del process
    eventually(lambda: gc.collect() >= 0 and forgotten() is None)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("entry", ["with", "detach", "async with"])
def test_a_process_that_its_caller_never_gets_is_stopped(entry, error, seen, monkeypatch):
    def fail(*args):
        raise error

    async def enter():
        with pytest.raises(error):
            await start(["sleep", 30]).__aenter__()

    monkeypatch.setattr(starting, "start_thread", fail)
    monkeypatch.setattr(awaiting, "Task", fail)
    if entry == "async with":
        asyncio.run(enter())
    else:
        with pytest.raises(error):
            start(["sleep", 30]).__enter__() if entry == "with" else cuprum.detach(["sleep", 30])
    result = seen[-1].result
    assert result.outcome is Outcome.CANCELLED
    assert not alive(result.stages[0].pid)


def test_events_stay_in_order_when_the_start_of_the_callback_thread_is_interrupted(monkeypatch):
    def start_and_raise(name, target, real=starting.start_thread):
        real(name, target)
        raise KeyboardInterrupt

    def observe(event):
        if isinstance(event, Started):
            time.sleep(0.3)  # A second thread that served the run would overtake this one.
        names.append(type(event).__name__)

    names = []
    monkeypatch.setattr(starting, "start_thread", start_and_raise)
    with cuprum.scope(observe=observe), pytest.raises(KeyboardInterrupt):
        cuprum.detach(["sleep", 30])
    assert (names[0], names[-1]) == ("Started", "Finished")


def test_a_callback_that_stops_its_own_process_costs_observers_no_event(seen):
    with start(
        shell("echo ready; exec sleep 30"), on_line=lambda _: process.stop_sync()
    ) as process:
        process.wait_sync()
    names = [type(event).__name__ for event in seen]
    assert (names[0], *names[-2:]) == ("Started", "Exited", "Finished")


def test_a_finalizer_on_the_callback_thread_can_stop_the_run_before_any_callback(monkeypatch, seen):
    def serve(run, real=starting._serve_in_thread):
        stopped.append(eventually(lambda: processes)[0].stop_sync())
        real(run)

    processes, stopped = [], []
    monkeypatch.setattr(starting, "_serve_in_thread", serve)
    with start(["sleep", 30]) as process:
        processes.append(process)
        assert eventually(lambda: stopped)[0].outcome is Outcome.STOPPED
