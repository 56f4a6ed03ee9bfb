"""Has a callback that is stuck, and lists the files that are left after Ctrl-C."""

import os
import signal
import time

from cuprum import File, shell, start
from cuprum.unittests.in_program import prepare

prepare()


def stuck(line):
    print("stuck", flush=True)
    time.sleep(60)


signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with start(shell("echo; sleep 30"), on_line=stuck, stderr=File("log", atomic=True)):
        time.sleep(60)
except KeyboardInterrupt:
    print(*os.listdir(), "left", flush=True)
