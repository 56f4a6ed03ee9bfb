"""Under handle_signals, the main thread's blocks stop their runs in the order that they unwind."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from cuprum.unittests.support import GENEROUS, eventually, in_time, program, started

KINDS = ["blocking", "session", "asyncio", "trio"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_inner_block_stops_first_and_each_gets_the_hosts_signal(kind, number):
    with started(program("honesty/two_services", kind, 0.3), stderr=subprocess.DEVNULL) as host:
        host.stdout.readline()
        host.send_signal(number)
        assert host.wait(GENEROUS) in (-number, 128 + number)
    name = number.name.removeprefix("SIG")
    assert Path("log").read_text() == f"web {name}\ndb {name}\n"


@pytest.mark.parametrize("kind", ["blocking", "asyncio"])
def test_a_second_signal_still_kills_them_all(kind):
    with in_time(), started(program("honesty/two_services", kind, 30)) as host:
        host.stdout.readline()
        host.terminate()
        eventually(lambda: os.path.exists("web"))
        time.sleep(0.1)
        assert not os.path.exists("db")
        host.terminate()
        assert host.wait() == 143
