"""Under handle_signals, the main thread's blocks stop their runs in the order that they unwind."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from cuprum.unittests.support import GENEROUS, eventually, host_argv, in_time, started

# The web server takes a moment over its last requests, for which it needs the database.
PRELUDE = """
signal.signal(signal.SIGINT, signal.default_int_handler)
def service(name, last_work):
    traps = "; ".join(
        f"trap 'echo told >{name}; sleep {last_work}; echo {name} {each} >>log; exit' {each}"
        for each in ("INT", "TERM")
    )
    return f"{traps}; echo up; for n in $(seq 600); do sleep 0.05; done"
DB, WEB = service("db", 0), service("web", sys.argv[1])
"""
BLOCKING = """
with handle_signals(), start(shell(DB), grace=30) as db, start(shell(WEB), grace=30) as web:
    db.ready_sync(line="up", timeout=30), web.ready_sync(line="up", timeout=30)
    print(flush=True)
    web.wait_sync()
"""
SESSION = """
with handle_signals(), shell_session(grace=30) as session:
    session.detach(DB).ready_sync(line="up", timeout=30)
    with start(shell(WEB), grace=30) as web:
        web.ready_sync(line="up", timeout=30)
        print(flush=True)
        time.sleep(30)
"""
ASYNC = """
async def main():
    async with start(shell(DB), grace=30) as db, start(shell(WEB), grace=30) as web:
        await db.ready(line="up", timeout=30), await web.ready(line="up", timeout=30)
        print(flush=True)
        await web.wait()
with handle_signals():
    {}
"""
HOSTS = {
    "blocking": BLOCKING,
    "session": SESSION,
    "asyncio": ASYNC.format("asyncio.run(main())"),
    "trio": ASYNC.format("import trio; trio.run(main)"),
}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
@pytest.mark.parametrize("kind", HOSTS)
def test_the_inner_block_stops_first_and_each_gets_the_hosts_signal(kind, number):
    with started(host_argv(PRELUDE + HOSTS[kind], 0.3), stderr=subprocess.DEVNULL) as host:
        host.stdout.readline()
        host.send_signal(number)
        assert host.wait(GENEROUS) in (-number, 128 + number)
    name = number.name.removeprefix("SIG")
    assert Path("log").read_text() == f"web {name}\ndb {name}\n"


@pytest.mark.parametrize("kind", ["blocking", "asyncio"])
def test_a_second_signal_still_kills_them_all(kind):
    with in_time(), started(host_argv(PRELUDE + HOSTS[kind], 30)) as host:
        host.stdout.readline()
        host.terminate()
        eventually(lambda: os.path.exists("web"))
        time.sleep(0.1)
        assert not os.path.exists("db")
        host.terminate()
        assert host.wait() == 143
