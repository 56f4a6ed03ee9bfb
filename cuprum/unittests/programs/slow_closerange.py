"""Starts the command line's helper where closing a range of descriptors is very slow."""

import os
import time

from cuprum._cli.group_signals import group_signal_test
from cuprum.unittests.in_program import GENEROUS, prepare

prepare()
os.closerange = lambda low, high: time.sleep(GENEROUS)
read_end, write_end = os.pipe()
began = time.monotonic()
with group_signal_test():
    os.close(write_end)
    print(os.read(read_end, 1), time.monotonic() - began < GENEROUS)
