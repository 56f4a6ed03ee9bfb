"""Says "up", and then waits in the way that its argument names."""

import fcntl
import os
import select
import signal
import socket
import sys
import threading
import time

(reader, writer), (near, remote) = os.pipe(), socket.socketpair()


def poll(*ends):
    poller = select.poll()
    for end in ends:
        poller.register(end, select.POLLIN)
    poller.poll(30_000)


def taken():
    (lock := threading.Lock()).acquire()
    return lock


def open_a_fifo():
    os.mkfifo("fifo")
    os.open("fifo", os.O_RDONLY)


def lock_a_file_twice():
    for _ in range(2):
        fcntl.flock(os.open("f", os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)


def spin():
    while True:
        pass


WAITS = {
    "read stdin": lambda: os.read(0, 1),
    "select stdin": lambda: select.select([0], [], []),
    "poll stdin": lambda: poll(0),
    "read a pipe": lambda: os.read(reader, 1),
    "write to a pipe": lambda: os.write(writer, bytes(10**6)),
    "open a FIFO": open_a_fifo,
    "receive": lambda: near.recv(1),
    "poll a socket": lambda: poll(near),
    "accept": lambda: socket.create_server(("127.0.0.1", 0)).accept(),
    "run a child": lambda: os.system("sleep 30"),
    "sleep": lambda: time.sleep(30),
    "select nothing": lambda: select.select([], [], [], 30),
    "lock a file": lock_a_file_twice,
    "acquire a lock": lambda: taken().acquire(),
    "receive in a thread": lambda: threading.Thread(target=near.recv, args=[1]).start(),
    "spin": spin,
    "poll a socket and a pipe": lambda: poll(near, reader),
    "acquire a lock with a timeout": lambda: taken().acquire(timeout=30),
    "suspend itself": lambda: os.kill(os.getpid(), signal.SIGSTOP),
}
wait = WAITS[sys.argv[1]]
signal.alarm(30)
print("up", flush=True)
wait()
