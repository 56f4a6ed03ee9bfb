"""Requests served by real gunicorn and uWSGI. It has its own environment: ``tox -e servers``."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from cuprum.unittests.support import GENEROUS, ROOT, alive, eventually

APP = "cuprum.unittests.hosts.served_app:application"
# A server that is not stopped by then, because the test has died, is stopped by ``timeout``.
LIFETIME = 90

GUNICORN = [sys.executable, "-m", "gunicorn", "--bind=fd://{fd}", "--no-control-socket", APP]
UWSGI = [
    str(Path(sys.executable).with_name("uwsgi")),
    *("--http-socket", "fd://{fd}", "--module", APP, "--virtualenv", sys.prefix),
    *("--master", "--processes", "2", "--need-app", "--die-on-term"),
]
# Two requests can meet in the one gevent worker only if a run lets other greenlets go on.
SYNC, GEVENT = ["--workers=2"], ["--workers=1", "--worker-class=gevent"]
SERVERS = {
    "gunicorn-sync": [*GUNICORN, *SYNC],
    "gunicorn-sync-preload": [*GUNICORN, *SYNC, "--preload"],
    "gunicorn-gevent": [*GUNICORN, *GEVENT],
    "gunicorn-gevent-preload": [*GUNICORN, *GEVENT, "--preload"],
    # Since 2.0.27, uWSGI allows Python's threads with or without --enable-threads.
    "uwsgi": UWSGI,
    "uwsgi-enable-threads": [*UWSGI, "--enable-threads"],
    "uwsgi-two-threads": [*UWSGI, "--threads", "2"],
    "uwsgi-lazy-apps": [*UWSGI, "--lazy-apps"],
}


@contextmanager
def serving(argv, folder):
    """The port of a server on loopback. Requests wait in the socket until it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        server = subprocess.Popen(
            ["timeout", "--kill-after=5", str(LIFETIME), *(word.format(fd=fd) for word in argv)],
            pass_fds=[fd],
            stdin=subprocess.DEVNULL,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(ROOT), "MEETING_PLACE": str(folder)},
        )
    try:
        yield port
    finally:
        family = psutil.Process(server.pid).children(recursive=True)
        server.send_signal(signal.SIGTERM)
        server.wait(GENEROUS)
        for process in family:  # A worker that hangs can outlive its master.
            with suppress(psutil.NoSuchProcess):
                process.kill()
        eventually(lambda: not any(alive(process.pid) for process in family))


@pytest.fixture(params=SERVERS)
def get(request, tmp_path):
    def get(path):
        with closing(http.client.HTTPConnection("127.0.0.1", port, 2 * GENEROUS)) as connection:
            connection.request("GET", path)
            return json.load(connection.getresponse())

    with serving(SERVERS[request.param], tmp_path) as port:
        yield get


ANSWERS = {
    "/at_import": "imported\n",
    "/plain/0": [0, "0\n"],
    "/plain/3": [3, "3\n"],
    "/pty": "terminal",
    "/pipeline/100000": 100_000,
    "/timeout": "grandchild dead",
}


def test_one_request_at_a_time(get):
    for path, answer in ANSWERS.items():
        assert get(path) == answer, path


def test_many_requests_at_once(get):
    paths = list(ANSWERS) * 4
    with ThreadPoolExecutor(len(paths)) as pool:
        assert list(pool.map(get, paths)) == [ANSWERS[path] for path in paths]


def test_a_request_is_served_while_another_waits_for_its_run(get, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        left = pool.submit(get, "/meet/left")
        eventually((tmp_path / "left").exists)
        assert [get("/meet/right"), left.result()] == ["met\n"] * 2
