"""No kind of input or output blocks the event loop.

Nothing here is timed. Each slow party waits until it has seen the loop tick, so if one of our calls
blocked the loop on that party, neither would ever go on.
"""

import contextlib
import io
import os
import socket
import threading
from pathlib import Path

import anyio
import pytest

import cuprum
from cuprum import CAPTURE, File, iter_bytes, shell, transform
from cuprum.unittests.support import GENEROUS, eventually

DATA = (b"x" * 99 + b"\n") * 30_000
# It copies its input, but first, and again half way, it waits for the file to grow.
WAIT = 'size=$(wc -c <ticks); while [ "$(wc -c <ticks)" = "$size" ]; do sleep .005; done'
SLOW_CAT = shell(f"{WAIT}; dd bs=1 count=100 2>/dev/null; {WAIT}; cat")


async def tick():
    while True:
        with open("ticks", "a") as file:
            file.write(".")
        await anyio.sleep(0.001)


def until_a_tick():
    size = os.path.getsize("ticks")
    eventually(lambda: os.path.getsize("ticks") > size)


def in_a_thread(stack, work):
    (thread := threading.Thread(target=work)).start()
    stack.callback(thread.join)


def slow_pipe(stack):
    """A pipe that a thread fills slowly."""

    def fill():
        with open(write_end, "wb") as file:
            for half in (DATA[:500_000], DATA[500_000:]):
                until_a_tick()
                file.write(half)

    read_end, write_end = os.pipe()
    in_a_thread(stack, fill)
    return stack.enter_context(open(read_end, "rb"))


async def slow_pieces():
    for half in (DATA[:500_000], DATA[500_000:]):
        await anyio.sleep(0.005)
        yield half


class SlowUpload(io.BytesIO):
    async def read(self, size):
        await anyio.sleep(0.001)
        return super().read(size)


def saved(_):
    Path("in").write_bytes(DATA)
    return Path("in")


INPUTS = {
    "bytes": ("input", lambda _: DATA),
    "iterable": ("input", lambda _: iter(DATA.splitlines(keepends=True))),
    "async iterable": ("input", lambda _: slow_pieces()),
    "async read": ("input", lambda _: SlowUpload(DATA)),
    "another run": ("input", lambda _: iter_bytes(SLOW_CAT, input=DATA)),
    "blocking file": ("input", slow_pipe),
    "path": ("stdin", saved),
    "pipe": ("stdin", slow_pipe),
}


def slowly_emptied(stack, received, kind="pipe"):
    """A pipe or a socket that a thread empties slowly."""

    def empty():
        with open(read_end, "rb") as file:
            while not until_a_tick() and (data := file.read(1 << 20)):
                received.extend(data)

    pair = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    read_end, write_end = pair
    in_a_thread(stack, empty)
    return stack.enter_context(open(write_end, "wb"))


def slow_sink(received, ending=None):
    async def sink(data):
        received.extend(data if ending is None else data.encode() + ending)
        if ending is None or len(received) % 100_000 == 0:
            await anyio.sleep(0.001)

    return sink


def echoed(stack, received):
    stream = io.TextIOWrapper(slowly_emptied(stack, received))
    stack.enter_context(contextlib.redirect_stdout(stack.enter_context(stream)))
    return {"echo": True}


def into_file(stack, received, **options):
    stack.callback(lambda: received.extend(Path("out").read_bytes()))
    return {"stdout": [CAPTURE, File("out", **options)]}


OUTPUTS = {
    "callable": lambda _, received: {"stdout": received.extend},
    "async sink": lambda _, received: {"stdout": slow_sink(received)},
    "async on_line": lambda _, received: {"on_line": slow_sink(received, b"\n")},
    "pipe": lambda *given: {"stdout": slowly_emptied(*given)},
    "pipe and capture": lambda *given: {"stdout": [CAPTURE, slowly_emptied(*given)]},
    "socket and capture": lambda *given: {"stdout": [CAPTURE, slowly_emptied(*given, "socket")]},
    "echo": echoed,
    "file": into_file,
    "atomic file": lambda *given: into_file(*given, atomic=True),
}


async def by_start(target, **options):
    async with cuprum.start(target, **options) as process:
        await process.wait()


@pytest.mark.parametrize("call", [cuprum.run, by_start])
@pytest.mark.parametrize("target", [SLOW_CAT, SLOW_CAT | transform(iter, True)], ids=["cat", "def"])
@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("input", INPUTS)
def test_the_loop_ticks_on(loop, call, target, input, output):
    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(tick)
            with contextlib.ExitStack() as stack:
                name, source = INPUTS[input]
                options = {name: source(stack), **OUTPUTS[output](stack, received)}
                await call(target, timeout=GENEROUS, **options)
                # The threads have still to be joined, and they wait for ticks.
                await finish(stack.pop_all())
            group.cancel_scope.cancel()

    async def finish(stack):
        (thread := threading.Thread(target=stack.close)).start()
        while thread.is_alive():
            await anyio.sleep(0.001)

    Path("ticks").touch()
    received = bytearray()
    loop(main)
    assert received == DATA


async def by_send(_):
    async with cuprum.start(["cat"], stdin=cuprum.PIPE, stdout=cuprum.DEVNULL) as process:
        while True:
            await process.send("")


async def by_iterator(_):
    async for _ in cuprum.iter_lines(["yes"]):
        pass


async def nothing(_):
    pass


async def endless():
    while True:
        yield b""


@pytest.mark.parametrize(
    "flood",
    [
        by_send,
        by_iterator,
        lambda keep: cuprum.run(["yes"], on_line=len, keep=keep),
        lambda keep: cuprum.run(["yes"], on_line=nothing, keep=keep),
        lambda _: cuprum.run(["yes"], stdout=nothing),
        lambda _: cuprum.run(["cat"], input=iter(lambda: b"", None)),
        lambda _: cuprum.run(["cat"], input=endless()),
    ],
    ids=range(7),
)
def test_work_that_never_has_to_wait_lets_the_loop_tick(loop, flood):
    async def main():
        with anyio.move_on_after(0.1) as scope, cuprum.scope(drain=0):
            await flood(cuprum.Keep())
        assert scope.cancelled_caught

    loop(main)
