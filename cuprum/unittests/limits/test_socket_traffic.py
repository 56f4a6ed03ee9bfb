"""Traffic on a socket is work for ``idle_timeout``, and a silent socket is not."""

import shutil
import socket
import threading
import time
from contextlib import contextmanager, suppress

import pytest

import cuprum
from cuprum.unittests.limits.helpers import needs_proc
from cuprum.unittests.support import GENEROUS, python

pytestmark = needs_proc
needs_curl = pytest.mark.skipif(shutil.which("curl") is None, reason="needs curl")

WINDOW = 0.6
STEPS, PAUSE = 35, 0.04
"""A transfer takes more than two windows."""
CURL = ["curl", "-q", "--noproxy", "*", "--max-time", 30, "-s"]
CONNECT = """
import ast, os, select, signal, socket, struct, sys, time
signal.alarm(30)
peer = socket.socket(int(sys.argv[1]))
peer.connect(ast.literal_eval(sys.argv[2]))
"""


@contextmanager
def serving(serve, family=socket.AF_INET):
    """The address of a server on this machine, which gives one connection to ``serve``."""

    def accept():
        with suppress(OSError), listener.accept()[0] as peer:
            peer.settimeout(GENEROUS)
            serve(peer)

    # An empty path has Linux choose an unused name.
    address = {socket.AF_INET: ("127.0.0.1", 0), socket.AF_INET6: ("::1", 0)}.get(family, "")
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        pytest.skip(f"needs {family.name}: {error}")
    with listener:
        listener.settimeout(GENEROUS)
        # With a small buffer, the sender hears of each of our reads.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        (thread := threading.Thread(target=accept)).start()
        try:
            yield listener.getsockname()
        finally:
            thread.join()


def talk(run, code, serve, family=socket.AF_INET):
    with serving(serve, family) as address:
        client = python(CONNECT + code, int(family), repr(address))
        return run(client, idle_timeout=WINDOW, timeout=GENEROUS)


def trickle(peer):
    for _ in range(STEPS):
        peer.sendall(b"x")
        time.sleep(PAUSE)


def swallow(peer):
    while peer.recv(1 << 16):
        pass


@needs_curl
def test_a_silent_upload_by_curl(run, tmp_path):
    def receive_slowly(peer):
        received = b""
        while not received.endswith(b"the end") and (data := peer.recv(8192)):
            received += data
            time.sleep(PAUSE)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nstored")

    (file := tmp_path / "file").write_bytes(bytes(8192 * STEPS) + b"the end")
    with serving(receive_slowly) as (host, port):
        upload = [*CURL, "-H", "Expect:", "-T", file, f"http://{host}:{port}/"]
        assert run(upload, idle_timeout=WINDOW).stdout == "stored"


@needs_curl
def test_a_slow_download_by_curl_which_writes_nothing_until_the_end(run):
    def answer_slowly(peer):
        peer.recv(8192)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % STEPS)
        trickle(peer)

    with serving(answer_slowly) as (host, port):
        assert run([*CURL, f"http://{host}:{port}/"], idle_timeout=WINDOW).stdout == "x" * STEPS


@pytest.mark.parametrize(
    ("call", "family"),
    [
        ("peer.send(b'x')", socket.AF_INET6),
        ("peer.sendmsg([b'x'])", socket.AF_INET),
        ("os.sendfile(peer.fileno(), os.open(sys.executable, 0), 0, 1)", socket.AF_INET),
    ],
)
def test_each_way_of_sending(run, call, family):
    assert talk(run, f"for _ in range({STEPS}): {call}; time.sleep({PAUSE})", swallow, family).ok


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
def test_slowly_reading_what_arrived_long_ago(run, family):
    code = f"while peer.recv(1): time.sleep({PAUSE})"
    assert talk(run, code, lambda peer: peer.sendall(bytes(STEPS)), family).ok


@pytest.mark.parametrize(
    "wait",
    ["True", "select.select([peer], [], [])", "(p := select.poll()).register(peer, 1) or p.poll()"],
)
def test_being_woken_by_a_unix_socket_whose_queue_is_always_empty(run, wait):
    assert talk(run, f"while ({wait}) and peer.recv(1): pass", trickle, socket.AF_UNIX).ok


def test_slowly_reading_datagrams(run):
    code = f"""
        import socket, time
        (own := socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", 0))
        own.settimeout(30)
        for _ in range({STEPS}): own.sendto(b"x", own.getsockname())
        for _ in range({STEPS}): own.recv(1); time.sleep({PAUSE})
    """
    assert run(python(code), idle_timeout=WINDOW).ok


RETRY = """
peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 50_000))
while True:
    try: peer.recv(1)
    except BlockingIOError: pass
"""
SILENCES = {
    "tcp": ("peer.send(b'hello'); peer.recv(1)", socket.AF_INET),
    "tcp, with a timeout on the socket": (RETRY, socket.AF_INET),
    "unix": ("peer.send(b'hello'); peer.recv(1)", socket.AF_UNIX),
    "unix, in select": ("while True: select.select([peer], [], [], 0.05)", socket.AF_UNIX),
    "unix, in poll": (
        "(p := select.poll()).register(peer, 1)\nwhile True: p.poll(50)",
        socket.AF_UNIX,
    ),
}


@pytest.mark.parametrize("silence", SILENCES)
def test_a_silent_socket_is_idle_whatever_others_carry(run, silence):
    def chat_elsewhere(peer):
        peer.settimeout(PAUSE)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            with socket.create_connection(listener.getsockname()) as other:
                while other.send(b"x"):
                    with suppress(TimeoutError):
                        return swallow(peer)

    code, family = SILENCES[silence]
    with pytest.raises(cuprum.TimeoutExpired) as caught:
        talk(run, code, chat_elsewhere, family)
    assert caught.value.timeout == WINDOW
