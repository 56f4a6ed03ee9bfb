"""The programs of ``test_inheritance``."""

import contextlib
import functools
import operator
import os
import signal
import subprocess
import sys
import threading
import time

from cuprum import TimeoutExpired, cmd, run_sync

from .tools import GENEROUS, entry_point


def _compare_with_subprocess(call):
    for argv in (["nice"], ["grep", "SigBlk", "/proc/self/status"]):
        ours, theirs = call(argv).stdout, subprocess.check_output(argv, text=True)
        print("same" if ours == theirs else f"{ours} is not {theirs}")


def change_mask_and_priority_in_a_thread(way):
    def in_the_background():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.nice(2)
        _compare_with_subprocess(call)

    call = entry_point(way)
    thread = threading.Thread(target=in_the_background)
    thread.start()
    thread.join()
    _compare_with_subprocess(call)


def change_mask_and_priority_between_runs(way):
    call = entry_point(way)
    _compare_with_subprocess(call)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.nice(5)
    _compare_with_subprocess(call)


def open_files_after_each_timeout(way, folder):
    def dawdle(frame, event, _):
        # As on a busy machine, a thread loses the processor just as it is about to spawn.
        if event == "call" and frame.f_code.co_name in ("spawn", "_execute_child"):
            time.sleep(0.002)

    call = entry_point(way)
    target = functools.reduce(operator.or_, [cmd("echo", "stray")] * 12)
    paths = [os.path.join(folder, str(n)) for n in range(64)]
    threading.setprofile(dawdle)
    sys.setprofile(dawdle)
    span = min(call(target, check=False).duration for _ in range(2))
    for n in range(40):  # The deadline falls at each point of the launch in turn.
        with contextlib.suppress(TimeoutExpired):
            call(target, timeout=0.002 + span * n / 40, grace=0, drain=0, check=False)
        # They get the numbers of the descriptors that the run has just closed.
        files = [os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) for path in paths]
        run_sync(["true"])  # A spawn that is still under way gets its chance.
        for file in files:
            os.close(file)


def run_a_script_that_is_open_for_writing(way, script):
    def close_after_the_first_attempt(event, details):
        if event == "subprocess.Popen":
            if attempts:
                writer.close()
            attempts.append(details)

    call, attempts = entry_point(way), []
    with open(script, "a") as writer:
        sys.addaudithook(close_after_the_first_attempt)
        print(call([script], timeout=GENEROUS).stdout)
