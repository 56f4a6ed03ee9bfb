"""Throws away a coroutine that is inside a session's block."""

import asyncio
import gc
import sys

from cuprum import shell_session
from cuprum.unittests.in_program import alive, eventually, prepare

prepare()
JOB = "sleep 30 >/dev/null 2>&1 & echo $!"
complaints = []
sys.unraisablehook = lambda report: complaints.append(repr(report.exc_value))


async def follow():
    async with shell_session() as session:
        job = int((await session.run(JOB)).stdout)
        pids.set_result((job, session.detach("sleep 30").pid))
        await asyncio.Future()


loop = asyncio.new_event_loop()
loop.set_exception_handler(lambda *report: None)
pids = loop.create_future()
task = loop.create_task(follow())
pids = loop.run_until_complete(pids)
loop.close()
del task
gc.collect()
eventually(lambda: not any(map(alive, pids)))
print(complaints)
