"""Has cuprum's own thread collect a generator that is inside a session's block."""

import gc
import sys
import threading
import time

from cuprum import PIPE, Outcome, TimeoutExpired, detach, run_sync, shell, shell_session
from cuprum.unittests.in_program import GENEROUS, alive, eventually, prepare

prepare()
JOB = "sleep 30 >/dev/null 2>&1 & echo $!"
complaints = []
sys.unraisablehook = lambda report: complaints.append(repr(report.exc_value))
gc.disable()
chatter = detach(shell("for n in $(seq 900); do echo; sleep .05; done"))
bystander = detach(["cat"], stdin=PIPE)
main, finalized = threading.get_ident(), threading.Lock()
finalized.acquire()


def collect_elsewhere():
    # The main thread allocates nothing between enabling the collector and the end of its wait. So
    # the collection falls to the thread that is reading the chatter.
    bystander.request_sync("all that was started has settled", timeout=GENEROUS)
    gc.set_threshold(1)
    gc.enable()
    finalized.acquire()
    gc.set_threshold(700)


def output_before_a_timeout():
    """A busy machine may need more time before the script says anything."""
    for timeout in (0.25, 1, 4, GENEROUS):
        began = time.monotonic()
        try:
            run_sync(shell("echo up; sleep 30"), timeout=timeout)
        except TimeoutExpired as error:
            assert time.monotonic() - began < timeout + GENEROUS, "it did not end in time"
            if error.stdout:
                return error.stdout
        else:
            raise AssertionError("it did not time out")


def others_are_unharmed():
    assert bystander.request_sync("still here", timeout=GENEROUS) == "still here"
    assert chatter.stop_sync().outcome is Outcome.STOPPED
    assert output_before_a_timeout() == "up\n"


def follow(itself):
    try:
        with shell_session() as session:
            yield int(session.run_sync(JOB).stdout), session.detach("sleep 30").pid
    finally:
        print(threading.get_ident() != main)
        finalized.release()


cycle = []
cycle.append(follow(cycle))
pids = next(cycle[0])
del cycle
collect_elsewhere()
eventually(lambda: not any(map(alive, pids)))
others_are_unharmed()
print(complaints)
