"""Shares 60 MB with three forks, which "read" or "write" it and sleep for the given time."""

import os
import sys
import time

held = bytearray(b"x") * 60_000_000
for _ in range(3):
    if not os.fork():
        time.sleep(0.1)
        if sys.argv[1] == "write":
            held[::4096] = bytes(len(held[::4096]))
        time.sleep(float(sys.argv[2]))
        os._exit(0)
for _ in range(3):
    os.wait()
