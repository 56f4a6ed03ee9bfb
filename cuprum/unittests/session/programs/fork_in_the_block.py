"""Forks inside a session's block, blocking and then async, and has the child leave it."""

import asyncio
import os
import sys

from cuprum import shell_session
from cuprum.unittests.in_program import alive, prepare

prepare()
JOB = "sleep 30 >/dev/null 2>&1 & echo $!"
complaints = []
sys.unraisablehook = lambda report: complaints.append(repr(report.exc_value))


def fork_in(session):
    job = int(session.run_sync(JOB).stdout)
    if child := os.fork():
        print(os.waitpid(child, 0)[1], alive(job), flush=True)
    return child


def blocking():
    with shell_session() as session:
        child = fork_in(session)
    if not child:
        os._exit(0)


async def in_task():
    async with shell_session() as session:
        child = fork_in(session)
    if not child:
        os._exit(0)


def awaiting():
    asyncio.run(in_task())


parent = os.getpid()
try:
    blocking()
    awaiting()
finally:
    if os.getpid() != parent:
        os._exit(1)
