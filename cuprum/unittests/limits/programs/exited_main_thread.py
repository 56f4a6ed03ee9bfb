"""Ends its main thread, and then holds the given number of bytes in another."""

import ctypes
import os
import sys
import threading
import time


def state():
    with open("/proc/self/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


def carry_on():
    while state() != "Z":
        time.sleep(0.005)
    _held = b"x" * int(sys.argv[1])
    print(os.getpid(), flush=True)
    time.sleep(30)
    os._exit(0)


threading.Thread(target=carry_on).start()
ctypes.CDLL(None).pthread_exit(None)
