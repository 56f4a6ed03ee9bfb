"""Runs a web server inside the block of a database, until a signal comes.

The web server takes a moment over its last requests, for which it needs the database. The
arguments are the kind of block, and the length of that moment.
"""

import signal
import sys
import time

import cuprum
from cuprum import handle_signals, shell, start
from cuprum.unittests.in_program import prepare

prepare()
signal.signal(signal.SIGINT, signal.default_int_handler)


def service(name, last_work):
    traps = "; ".join(
        f"trap 'echo told >{name}; sleep {last_work}; echo {name} {each} >>log; exit' {each}"
        for each in ("INT", "TERM")
    )
    return f"{traps}; echo up; for n in $(seq 600); do sleep 0.05; done"


kind, moment = sys.argv[1:]
DB, WEB = service("db", 0), service("web", moment)


async def main():
    async with start(shell(DB), grace=30) as db, start(shell(WEB), grace=30) as web:
        await db.ready(line="up", timeout=30)
        await web.ready(line="up", timeout=30)
        print(flush=True)
        await web.wait()


if kind == "blocking":
    with handle_signals(), start(shell(DB), grace=30) as db, start(shell(WEB), grace=30) as web:
        db.ready_sync(line="up", timeout=30)
        web.ready_sync(line="up", timeout=30)
        print(flush=True)
        web.wait_sync()
elif kind == "session":
    with handle_signals(), cuprum.shell_session(grace=30) as session:
        session.detach(DB).ready_sync(line="up", timeout=30)
        with start(shell(WEB), grace=30) as web:
            web.ready_sync(line="up", timeout=30)
            print(flush=True)
            # Python 3.14 can begin a sleep without handling a signal that has only just come.
            for _ in range(600):
                time.sleep(0.05)
elif kind == "asyncio":
    import asyncio

    with handle_signals():
        asyncio.run(main())
else:
    import trio

    with handle_signals():
        trio.run(main)
