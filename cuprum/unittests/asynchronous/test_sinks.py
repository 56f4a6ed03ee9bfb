"""Async sinks and an async ``on_line``."""

import asyncio
import os
import socket
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import pytest
import trio

import cuprum
from cuprum import CAPTURE, File, Job, Outcome, Retry, Secret, cmd, run, shell
from cuprum.testing import Script, simulate
from cuprum.unittests.asynchronous.support import AsyncFile
from cuprum.unittests.support import SOON, alive, eventually, eventually_async, in_time, on_loop

NUMBERS = "".join(f"{n}\n" for n in range(1, 300_001)).encode()
COUNT = cmd("seq", 300_000)


class Slow:
    """Takes a turn of the loop over each piece, and fails if it is given two at once."""

    def __init__(self):
        self.pieces, self._is_busy = [], False

    async def write(self, piece):
        assert not self._is_busy
        self._is_busy = True
        await anyio.sleep(0)
        self.pieces.append(piece)
        self._is_busy = False

    @property
    def data(self):
        return b"".join(self.pieces)


async def stuck(_):
    await anyio.sleep(60)


async def by_start(target, **options):
    async with cuprum.start(target, **options) as process:
        return await process.wait()


async def by_batch(target, **options):
    return (await cuprum.run_many([target], limit=2, **options)).results[0]


async def by_session(target, **options):
    async with cuprum.shell_session() as session:
        return await session.run('"$@"', *target.argv, **options)


async def by_iterator(target, **options):
    async for _ in cuprum.iter_bytes(target, stdout=[CAPTURE, options.pop("stdout")], **options):
        pass


@pytest.mark.parametrize("call", [run, by_start, by_batch, by_session, by_iterator])
@pytest.mark.parametrize("form", [lambda s: s, lambda s: s.write, lambda s: lambda d: s.write(d)])
def test_a_sink_has_had_everything_in_order_when_the_call_returns(loop, call, form):
    sink = Slow()
    loop(partial(call, COUNT, stdout=form(sink)))
    assert sink.data == NUMBERS


@pytest.mark.parametrize("form", [lambda s: s.write, lambda s: lambda line: s.write(line)])
def test_on_line_is_awaited_for_each_line(loop, form):
    sink = Slow()
    target = shell('seq 1500; sleep .1; printf "no $1" >&2', Secret("hunter2"))
    loop(partial(run, target, on_line=form(sink), label="job"))
    assert sink.pieces == [*map(str, range(1, 1501)), "no ***"]
    assert (sink.pieces[-1].stream, sink.pieces[-1].label) == ("stderr", "job")


@pytest.mark.parametrize("name", ["asyncio", "uvloop"])
def test_a_stream_writer_is_drained_and_left_open(name):
    async def main():
        ours, theirs = socket.socketpair()
        _, writer = await asyncio.open_connection(sock=ours)
        reader, other = await asyncio.open_connection(sock=theirs)
        flood = shell("head -c 30000000 /dev/zero; touch done")
        call = asyncio.create_task(run(flood, stdout=writer))
        await asyncio.sleep(SOON)
        assert writer.transport.get_write_buffer_size() < 1 << 20 and os.listdir() == []
        await reader.readexactly(30_000_000)
        assert (await call).ok and not writer.is_closing()
        other.close()
        await other.wait_closed()
        with pytest.raises(ConnectionError):
            await run(["yes"], stdout=writer)
        writer.close()
        with suppress(ConnectionError):
            await writer.wait_closed()

    on_loop(name, main)


def test_an_anyio_stream(loop):
    async def main():
        send, receive = anyio.create_memory_object_stream(10_000)
        with send, receive:
            await run(COUNT, stdout=send)
            await send.send(b"still open")
            send.close()
            assert b"".join([data async for data in receive]) == NUMBERS + b"still open"

    loop(main)


def test_a_trio_stream_that_has_a_descriptor():
    async def main():
        async def receive():
            received.extend([data async for data in output])

        received, (output, input) = [], map(trio.lowlevel.FdStream, os.pipe())
        async with output, trio.open_nursery() as nursery, input:
            nursery.start_soon(receive)
            await run(COUNT, stdout=input)
        assert b"".join(received) == NUMBERS

    trio.run(main)


@pytest.mark.parametrize("mode", ["w", "wb"])
def test_an_async_file_is_flushed(loop, mode):
    with open("out", mode) as file:
        loop(partial(run, ["echo", "é"], stdout=AsyncFile(file)))
        assert Path("out").read_text() == "é\n"


@pytest.mark.parametrize("name", ["stdout", "on_line"])
@pytest.mark.parametrize("script", ["echo a", "echo a; exit 1", "echo a; sleep 30", "yes"])
def test_a_timeout_cancels_one_that_is_stuck(loop, name, script):
    options = {name: stuck, "stderr": File("log", atomic=True), "check": False, "drain": 0.05}
    with in_time(), pytest.raises(cuprum.TimeoutExpired) as caught:
        loop(partial(run, shell(script), timeout=SOON, **options))
    assert caught.value.result.outcome is Outcome.TIMED_OUT and os.listdir() == []


def test_a_budget_cancels_it_too_but_not_while_paused(loop):
    async def main():
        async def sink(data):
            with clock.paused():
                await anyio.sleep(1.5 * SOON)
            story.append(data)
            await stuck(data)

        with cuprum.budget(SOON) as clock, pytest.raises(cuprum.TimeoutExpired, match="budget"):
            await run(["echo", "a"], stdout=sink)

    story = []
    loop(main)
    assert story == [b"a\n"]


@pytest.mark.each_loop
@pytest.mark.parametrize("script", ["echo $$", "echo $$; sleep 30"])
@pytest.mark.parametrize("waits", ["run", "block", "end of block"])
def test_a_cancelled_call_leaves_no_task_in_one_that_is_stuck(loop, script, waits):
    async def main():
        async def sink(pid):
            try:
                is_called.set()
                scope.deadline = anyio.current_time() + 0.05
                await stuck(pid)
            finally:
                story.append(pid)

        story, is_called, options = [], anyio.Event(), {"stdout": sink, "drain": 0.05}
        with in_time(), anyio.CancelScope() as scope:
            if waits == "run":
                await run(shell(script), **options)
            async with cuprum.start(shell(script), **options):
                await (is_called.wait() if waits == "end of block" else anyio.sleep(60))
        assert scope.cancelled_caught and not alive(story[0])

    loop(main)


def test_it_gets_the_last_words_of_a_run_that_is_ended(loop):
    sink, target = Slow(), shell("trap 'echo tidied; exit' TERM; sleep 30 & wait")
    with pytest.raises(cuprum.TimeoutExpired):
        loop(partial(run, target, stdout=sink, timeout=SOON, drain=10))
    assert sink.data == b"tidied\n"


@pytest.mark.parametrize("name", ["stdout", "on_line"])
@pytest.mark.parametrize("error", [LookupError(), SystemExit(), asyncio.CancelledError()], ids=repr)
def test_what_it_raises_stops_the_run_and_is_raised(loop, name, error):
    async def sink(_):
        raise error

    async def main():
        with in_time(), pytest.raises(type(error)) as caught:
            await run(shell("echo a; sleep 30"), **{name: sink})
        assert caught.value is error

    loop(main)


def test_a_line_past_the_limit_ends_the_run(loop):
    with pytest.raises(cuprum.OutputLimitExceeded):
        options = {"on_line": Slow().write, "max_output": 100, "keep": cuprum.Keep()}
        loop(partial(run, ["cat", "/dev/zero"], **options))


def test_it_may_stop_its_own_process(loop):
    async def main():
        async def on_line(line):
            results.append(await process.stop())

        async with cuprum.start(shell("echo a; sleep 30"), on_line=on_line) as process:
            await process.wait()
        await anyio.wait_all_tasks_blocked()

    results = []
    with in_time():
        loop(main)
    assert [result.outcome for result in results] == [Outcome.STOPPED]


def test_one_that_waits_for_its_own_process_still_gets_all_the_lines(loop):
    async def main():
        async def on_line(line):
            lines.append(line)
            await process.wait()

        async with cuprum.start(["seq", 5000], on_line=on_line) as process:
            await eventually_async(lambda: len(lines) == 5000)

    def on_line(line):
        lines.append(line)
        process.wait_sync()
        time.sleep(0.01 * (line == "1"))

    lines = []
    loop(main)
    with cuprum.start(["seq", 5000], on_line=on_line) as process:
        process.wait_sync()
    assert eventually(lambda: len(lines) == 10_000)


def test_with_retry_it_gets_one_whole_attempt(loop):
    sink, target = Slow(), shell("seq 300000; test -e tried || ! touch tried")
    assert loop(partial(run, target, stdout=sink, retry=Retry(2, backoff=0))).earlier
    assert sink.data == NUMBERS


def test_the_runs_of_a_batch_take_turns_with_a_shared_one(loop):
    data, log, lines = Slow(), Slow(), Slow()
    targets = [shell("seq 600; printf half >&2")] * 4
    options = {"stdout": data, "stderr": log, "on_line": lines.write}
    loop(partial(cuprum.run_many, targets, limit=4, **options))
    assert data.data == NUMBERS[: NUMBERS.index(b"601")] * 4
    assert (log.data, len(lines.pieces)) == (b"half\nhalf\nhalf\nhalf", 2404)


def test_one_job_with_a_stuck_sink_holds_up_no_other(loop):
    jobs = [Job(["echo"], on_line=stuck, timeout=2 * SOON), Job(["echo"], on_line=Slow().write)]
    order, options = [], {"limit": 2, "check": False}
    loop(partial(cuprum.run_many, jobs, on_result=lambda index, _: order.append(index), **options))
    assert order == [1, 0]


def test_they_are_simulated(loop):
    sink = Slow()
    with simulate() as world:
        world.on("make", script=Script().out("a\n").sleep(60).out("b\n"))
        loop(partial(run, ["make"], stdout=sink, timeout=3600))
        assert (sink.data, world.now) == (b"a\nb\n", 60)
        with pytest.raises(cuprum.TimeoutExpired):
            loop(partial(run, ["make"], stdout=stuck, timeout=3600))


class Drained:
    def write(self, data):
        pass

    async def drain(self):
        pass


class SendStream:
    async def send(self, data):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"on_line": stuck},
        {"stdout": stuck},
        {"stderr": Slow()},
        {"stdout": [CAPTURE, Drained()]},
        {"stdout": SendStream()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_blocking_calls_refuse_them_by_name(options):
    touch = ["touch", "ran"]
    with cuprum.shell_session() as session:
        for call in (
            partial(cuprum.run_sync, touch),
            partial(cuprum.run_sync, touch, retry=Retry(2)),
            partial(cuprum.detach, touch),
            partial(cuprum.run_many_sync, [touch]),
            partial(session.run_sync, "touch ran"),
            lambda **options: cuprum.run_many_sync([touch, Job(touch, **options)]),
            lambda **options: cuprum.start(touch, **options).__enter__(),
        ):
            with pytest.raises(TypeError, match=f"^{next(iter(options))} is async"):
                call(**options)
    assert os.listdir() == []
