"""Runs a program behind a slow link: ``python delay.py ROUND_TRIP_SECONDS PROGRAM ARGUMENT...``."""

import os
import subprocess
import sys
import time
from queue import SimpleQueue
from threading import Thread


def read(source, queue, delay):
    while data := os.read(source.fileno(), 1 << 16):
        queue.put((time.monotonic() + delay, data))
    queue.put(None)


def carry(source, target, delay):
    Thread(target=read, args=(source, queue := SimpleQueue(), delay), daemon=True).start()
    with target:
        for due, data in iter(queue.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            target.write(data)
            target.flush()


if __name__ == "__main__":
    one_way = float(sys.argv[1]) / 2
    with subprocess.Popen(sys.argv[2:], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        Thread(target=carry, args=(sys.stdin, server.stdin, one_way), daemon=True).start()
        carry(server.stdout, sys.stdout.buffer, one_way)
