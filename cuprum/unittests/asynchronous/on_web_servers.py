"""Streaming endpoints under real web servers, on loopback: ``tox -e web``."""

import os
import socket
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead

import psutil
import pytest

from cuprum.unittests.support import GENEROUS, eventually, program, started

DATA = os.urandom(20 << 20)


class Service:
    def __init__(self, name, pid, port):
        self.name, self._process, self._port = name, psutil.Process(pid), port

    def connect(self):
        return closing(HTTPConnection("127.0.0.1", self._port, timeout=GENEROUS))

    def ask(self, path, body=None, headers=()):
        """The response's body. The request's own is sent meanwhile, as curl would do it."""
        with self.connect() as connection:
            connection.putrequest("GET" if body is None else "POST", path)
            for header in (("Content-Length", len(body or b"")), *headers):
                connection.putheader(*header)
            connection.endheaders()
            sender = threading.Thread(target=connection.sock.sendall, args=[body or b""])
            sender.start()
            try:
                response = connection.getresponse()
                assert response.status == 200
                return response.read()
            finally:
                sender.join()

    def commands(self):
        """The processes that it has started for requests, which excludes cuprum's watcher."""
        names = []
        for child in self._process.children(recursive=True):
            try:
                names.append(child.name())
            except psutil.NoSuchProcess:
                continue
        return [name for name in names if name in ("yes", "cat", "sleep", "wc")]

    def memory(self):
        return self._process.memory_info().rss


@pytest.fixture(params=["fastapi", "aiohttp"])
def service(request):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = program("asynchronous/web_service", request.param, listener.fileno())
        with started(argv, pass_fds=[listener.fileno()]) as process:
            yield Service(request.param, process.pid, listener.getsockname()[1])
            process.terminate()
            process.wait(GENEROUS)


def test_the_response_is_whole(service):
    assert service.ask("/numbers").split() == [b"%d" % n for n in range(1, 500_001)]


@pytest.mark.parametrize("path", ["/failing", "/slow"])
def test_a_program_that_fails_half_way_never_gives_a_whole_response(service, path):
    with pytest.raises((IncompleteRead, ConnectionError)):
        service.ask(path)
    assert service.commands() == []


@pytest.mark.parametrize(("path", "stall"), [("/silent", 0), ("/endless", 0), ("/endless", 0.5)])
def test_a_client_that_disconnects_leaves_no_process(service, path, stall):
    for _ in range(3):
        with service.connect() as connection:
            connection.request("GET", path)
            with connection.getresponse() as response:
                assert response.read(2)
                eventually(service.commands)
                time.sleep(stall)
        eventually(lambda: not service.commands())


def test_a_stalled_client_holds_memory_flat(service):
    with service.connect() as connection:
        connection.request("GET", "/endless")
        with connection.getresponse() as response:
            response.read(2)
            before = service.memory()
            time.sleep(2)
            assert service.memory() - before < 10 << 20
            assert response.read(50 << 20) == b"y\n" * (25 << 20)


def test_a_request_body_is_the_input(service):
    assert int(service.ask("/count", DATA)) == len(DATA)


def test_a_request_body_is_the_input_while_the_response_is_sent(service):
    assert service.ask("/copy", DATA) == DATA


@pytest.mark.parametrize("service", ["fastapi"], indirect=True)
def test_a_body_that_the_response_is_reading_too_is_refused(service):
    with pytest.raises((IncompleteRead, ConnectionError)):
        service.ask("/contested/plain", b"data")
    for how in ("run", "iterator"):
        assert b"pass an UploadFile" in service.ask(f"/contested/{how}", b"data")
    assert service.ask("/uncontested", DATA) == DATA


def test_an_upload_that_is_cut_off_leaves_no_process(service):
    with service.connect() as connection:
        connection.request("POST", "/count", b"half", {"Content-Length": 100})
        eventually(service.commands)
    eventually(lambda: not service.commands())


@pytest.mark.parametrize("service", ["fastapi"], indirect=True)
@pytest.mark.parametrize("path", ["/upload", "/spooled"])
@pytest.mark.parametrize("data", [b"short", DATA], ids=len)
def test_an_uploaded_file_is_the_input(service, path, data):
    head = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    kind = "Content-Type", "multipart/form-data; boundary=edge"
    assert service.ask(path, head + data + b"\r\n--edge--\r\n", [kind]) == data
