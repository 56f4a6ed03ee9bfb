"""Runs one short, busy child after another, as a build does."""

import os
import time

until = time.monotonic() + 1.6
while time.monotonic() < until:
    if not os.fork():
        while time.process_time() < 0.015:
            pass
        os._exit(0)
    os.wait()
