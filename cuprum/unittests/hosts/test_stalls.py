"""A FIFO, a reader or a sink that is not ready holds up nothing but itself."""

import gc
import io
import os
import time
from contextlib import suppress

import anyio
import pytest

import cuprum
from cuprum.unittests.hosts.programs import stalls as programs
from cuprum.unittests.hosts.second_interpreter import run_function
from cuprum.unittests.support import GENEROUS, alive, eventually, eventually_async


def test_runs_that_wait_on_fifos_delay_no_other_run_and_no_fork(way, tmp_path):
    words = run_function(programs.run_and_fork_while_forty_wait_on_fifos, way, tmp_path)
    assert words == ["through"] * 40


def test_the_reader_of_a_fifo_sees_its_end_before_anyone_waits_for_the_run(tmp_path):
    def at_the_end():
        with suppress(BlockingIOError):
            pieces.append(os.read(reader.fileno(), 100))
        return pieces[-1:] == [b""]

    fifo, pieces = tmp_path / "fifo", []
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as reader:
        with cuprum.start(["seq", 3], stdout=fifo):
            eventually(at_the_end)
    assert b"".join(pieces) == b"1\n2\n3\n"


@pytest.fixture
def _no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collections")
class TestAReaderThatHasStoppedReading:
    """Each child prints far more than is buffered for a reader."""

    def test_a_wait_by_its_own_thread_returns_and_no_line_is_lost(self):
        with cuprum.start(["seq", "-f", "%0100.0f", 400_000]) as process:
            lines = process.lines()
            assert int(next(lines)) == 1
            assert process.wait_sync(GENEROUS) is not None
            last = 1
            for last, line in enumerate(lines, 2):
                if int(line) != last:
                    pytest.fail(f"line {last} is {line}")
            assert last == 400_000

    def test_a_wait_by_its_own_task_returns_and_no_line_is_lost(self, loop):
        async def main():
            async with cuprum.start(["seq", "-f", "%0100.0f", 200_000]) as process:
                lines = process.lines()
                first = await anext(lines)
                assert await process.wait(GENEROUS) is not None
                return [int(first), *[int(line) async for line in lines]]

        assert loop(main) == list(range(1, 200_001))

    def test_a_wait_returns_while_it_lies_uncollected_in_a_cycle(self):
        with cuprum.start(["seq", 5_000_000]) as process:
            cycle = [process.lines()]
            cycle.append(cycle)
            assert next(cycle[0]) == "1"
            del cycle
            assert process.wait_sync(GENEROUS) is not None

    @pytest.mark.parametrize("kind", ["lines", "chunks"])
    def test_closing_it_lets_the_child_go_on(self, kind):
        with cuprum.start(["seq", 5_000_000]) as process:
            reader = getattr(process, kind)()
            assert next(reader)
            reader.close()
            reader.close()
            eventually(lambda: not alive(process.pid))
            assert process.wait_sync().ok

    @pytest.mark.parametrize("kind", ["lines", "chunks"])
    def test_leaving_its_block_lets_the_child_go_on(self, kind, loop):
        async def main():
            async with cuprum.start(["seq", 5_000_000]) as process:
                with getattr(process, kind)() as reader:
                    assert await anext(reader)
                await eventually_async(lambda: not alive(process.pid))
                return await process.wait()

        assert loop(main).ok


class FullSink(io.RawIOBase):
    """Takes nothing until it is told to, like a full pipe that does not block."""

    def __init__(self):
        self.full, self.refusals, self.taken = True, 0, b""

    def writable(self):
        return True

    def write(self, data):
        if self.full:
            self.refusals += 1
            return None
        self.taken += data
        return len(data)


def test_a_sink_that_stays_full_is_not_tried_in_a_busy_loop(loop):
    async def main():
        async with cuprum.start(["echo", "kept"], stdout=sink) as process:
            try:
                await eventually_async(lambda: sink.refusals)
                before, began = sink.refusals, time.monotonic()
                await anyio.sleep(0.25)
                # A busy machine only lowers this.
                rate = (sink.refusals - before) / (time.monotonic() - began)
            finally:
                sink.full = False
            await process.wait()
        return rate

    sink = FullSink()
    assert loop(main) < 1200
    assert sink.taken == b"kept\n"
