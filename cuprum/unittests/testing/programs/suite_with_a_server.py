"""A user's tests, whose session fixture holds a live process. A second pytest runs a copy."""

import asyncio

import pytest

from cuprum import PIPE, TimeoutExpired, cmd, detach, run, run_sync, start


@pytest.fixture(scope="session")
def server():
    with start(["cat"], stdin=PIPE, on_line=len, idle_timeout=60) as process:
        yield process


def test_talks_to_it(cuprum_no_leaks, server):
    assert server.request_sync("a\n", timeout=30) == "a"
    assert asyncio.run(server.request("b\n", timeout=30)) == "b"


def test_runs_beside_it(cuprum_no_leaks, server):
    asyncio.run(run(cmd("true") | cmd("cat")))
    with pytest.raises(TimeoutExpired):
        run_sync(["sleep", 30], timeout=0.05)


def test_a_leak_beside_it_is_still_found(server):
    from cuprum.testing._leaks import no_leaks

    with pytest.raises(AssertionError) as caught, no_leaks(timeout=0.1):
        leaked = detach(["sleep", 30])
    leaked.stop_sync()
    assert f"process {leaked.pid}" in str(caught.value)
    assert f"process {server.pid}" not in str(caught.value)
