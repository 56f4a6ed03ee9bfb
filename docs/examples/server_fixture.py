"""A pytest fixture that starts a real HTTP server, waits for it, and tears it down.

Usage: pytest server_fixture.py
"""

import sys
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path

import pytest

from cuprum import cmd, start


@pytest.fixture
def port(tmp_path: Path) -> Iterator[int]:
    server = cmd(sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", 0, cwd=tmp_path)
    with start(server, timeout=60) as process:
        announcement = process.ready_sync(line=r"port (\d+)", timeout=30)
        yield int(announcement[1])


def test_it_serves_a_file(port: int, tmp_path: Path) -> None:
    (tmp_path / "hello.txt").write_text("hello")
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/hello.txt")
    assert connection.getresponse().read() == b"hello"
    connection.close()
