"""A FIFO, a reader or a sink that is not ready holds up nothing but itself."""

import gc
import io
import os
import time
from contextlib import suppress

import anyio
import pytest

import cuprum
from cuprum.unittests.hosts.second_interpreter import in_host
from cuprum.unittests.support import GENEROUS, alive, eventually, eventually_async

FORTY_WAITING = {
    "blocking": """
        from concurrent.futures import ThreadPoolExecutor
        pool, together = ThreadPoolExecutor(40), threading.Barrier(41)

        def wait_on(fifo):
            together.wait()
            return run_sync(["echo", "through"], stdout=File(fifo), timeout=40)

        async def forty():
            waiting = [asyncio.wrap_future(pool.submit(wait_on, fifo)) for fifo in fifos]
            together.wait()
            return waiting
    """,
    "async": """
        async def forty():
            runs = [run(["echo", "through"], stdout=File(fifo), timeout=40) for fifo in fifos]
            waiting = [*map(asyncio.create_task, runs)]
            await asyncio.sleep(0)
            return waiting
    """,
}


@pytest.mark.parametrize("way", FORTY_WAITING)
def test_runs_that_wait_on_fifos_delay_no_other_run_and_no_fork(way, tmp_path):
    code = """
        import psutil
        fifos = [os.path.join(sys.argv[1], str(n)) for n in range(40)]
        for fifo in fifos:
            os.mkfifo(fifo)

        async def main():
            waiting, began = await forty(), time.monotonic()
            for _ in range(30):
                await run(["true"])
                if (forked := os.fork()) == 0:
                    os._exit(0)
                os.waitpid(forked, 0)
                assert time.monotonic() - began < GENEROUS, "runs or forks are being held up"
            ours = psutil.Process().num_threads() - 40 * (sys.argv[2] == "blocking")
            assert ours < 10, f"the wait takes {ours} threads"
            assert not any(each.done() for each in waiting)
            readers = [os.open(fifo, os.O_RDONLY | os.O_NONBLOCK) for fifo in fifos]
            await asyncio.gather(*waiting)
            print(*(os.read(reader, 100).decode() for reader in readers))

        asyncio.run(main())
    """
    assert in_host(FORTY_WAITING[way], code, args=[tmp_path, way]) == ["through"] * 40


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
