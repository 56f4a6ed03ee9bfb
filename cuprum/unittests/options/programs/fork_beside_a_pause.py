"""Forks at each line of another thread's pause, and has the child pause the same budget."""

import os
import queue
import signal
import sys
import threading
import time

from cuprum import budget
from cuprum.unittests.in_program import prepare

prepare()
reached, go_on = queue.SimpleQueue(), queue.SimpleQueue()


def trace(frame, event, _):
    if not frame.f_code.co_filename.endswith("budget.py"):
        return None
    if event == "line":
        reached.put(True)
        go_on.get()
    return trace


def pause_line_by_line():
    sys.settrace(trace)
    with clock.paused():
        pass
    reached.put(False)


def is_running():
    before = clock.remaining
    time.sleep(0.002)
    return clock.remaining < before


endings = []
with budget(600) as clock:
    threading.Thread(target=pause_line_by_line, daemon=True).start()
    while not any(endings) and reached.get():
        if (child := os.fork()) == 0:
            signal.alarm(10)
            with clock.paused():
                stopped = not is_running()
            os._exit(0 if stopped and is_running() else 1)
        endings.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        go_on.put(None)
print(*set(endings), len(endings) > 10)
