"""Runs other commands while nobody reads the stream that a run on a pty inherits."""

import asyncio
import os
import signal

from cuprum import INHERIT, run
from cuprum.unittests.in_program import prepare

prepare()


async def main():
    flood = ["head", "-c", 500_000, "/dev/zero"]
    stalled = asyncio.create_task(run(flood, pty=True, stdout=INHERIT))
    for _ in range(3):
        await run(["sleep", 0.05])
    os.write(saved, b"%r " % stalled.done())
    size = 0
    while size < 500_000:
        size += len(await asyncio.to_thread(os.read, reader, 1 << 20))
    os.write(saved, b"%r" % (await stalled).ok)


signal.alarm(30)
saved, (reader, writer) = os.dup(1), os.pipe()
os.dup2(writer, 1)
asyncio.run(main())
