"""The programs of ``test_stalls``."""

import os
import threading
import time

from cuprum import File, run, run_sync

from .tools import GENEROUS


def run_and_fork_while_forty_wait_on_fifos(way, folder):
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    import psutil

    async def forty_threads():
        def wait_on(fifo):
            together.wait()
            return run_sync(["echo", "through"], stdout=File(fifo), timeout=40)

        together = threading.Barrier(41)
        waiting = [asyncio.wrap_future(pool.submit(wait_on, fifo)) for fifo in fifos]
        together.wait()
        return waiting

    async def forty_tasks():
        runs = [run(["echo", "through"], stdout=File(fifo), timeout=40) for fifo in fifos]
        waiting = [*map(asyncio.create_task, runs)]
        await asyncio.sleep(0)
        return waiting

    async def main():
        waiting = await (forty_threads() if way == "blocking" else forty_tasks())
        began = time.monotonic()
        for _ in range(30):
            await run(["true"])
            if (forked := os.fork()) == 0:
                os._exit(0)
            os.waitpid(forked, 0)
            assert time.monotonic() - began < GENEROUS, "runs or forks are being held up"
        ours = psutil.Process().num_threads() - 40 * (way == "blocking")
        assert ours < 10, f"the wait takes {ours} threads"
        assert not any(each.done() for each in waiting)
        readers = [os.open(fifo, os.O_RDONLY | os.O_NONBLOCK) for fifo in fifos]
        await asyncio.gather(*waiting)
        print(*(os.read(reader, 100).decode() for reader in readers))

    pool = ThreadPoolExecutor(40)  # It starts no thread until it is given work.
    fifos = [os.path.join(folder, str(n)) for n in range(40)]
    for fifo in fifos:
        os.mkfifo(fifo)
    asyncio.run(main())
