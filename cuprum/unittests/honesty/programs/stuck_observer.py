"""Has an observer that is stuck, and shows the outcome and the files after Ctrl-C."""

import os
import signal
import threading
import time

from cuprum import File, scope, start
from cuprum.unittests.in_program import prepare

prepare()


def stuck(event):
    if type(event).__name__ == "Exited":
        print("stuck", flush=True)
        released.wait(60)


released = threading.Event()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with scope(observe=stuck), start(["echo"], stdout=File("out", atomic=True)) as process:
        time.sleep(60)
except KeyboardInterrupt:
    released.set()
    print(process.wait_sync().outcome.name, os.listdir(), flush=True)
