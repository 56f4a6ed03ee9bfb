"""Where a live run's sinks, callbacks and observers run while its caller is busy.

For ``with start`` and ``detach`` that is a thread of its own. For ``async with`` it is the event
loop, on which a task looks after the run.
"""

import threading
from functools import partial

from cuprum._host.threads import start_thread
from cuprum._host.wakeup import AsyncWakeup, new_wakeup
from cuprum._run.run import Run
from cuprum._run.waiting import drive

_HEAD_START = 100_000_000
_NO_THREAD_YET = -1


def start_callback_thread(run: Run) -> threading.Thread:
    run.user_code.thread = _NO_THREAD_YET
    try:
        thread = start_thread("cuprum-callbacks", partial(_serve_in_thread, run))
        run.user_code.thread = thread.ident
    except BaseException:  # The thread may never run, so whoever waits has to do its work.
        run.user_code.thread = None
        raise
    run.notify()
    return thread


def _serve_in_thread(run: Run) -> None:
    # A callback may use the Process, so let the caller get it first. We hold back until the caller
    # waits on it, or for a moment.
    wakeup, until = new_wakeup(), run.engine.now() + _HEAD_START
    while run.user_code.thread == _NO_THREAD_YET or (
        not run.is_waited_for and run.engine.now() < until
    ):
        wakeup.wait(0.001)
    # If our start was interrupted, the caller serves the run. Two threads would reorder its events.
    if run.user_code.thread is not None:
        drive(run, run.until_result())


async def serve_on_event_loop(run: Run, wakeup: AsyncWakeup) -> None:
    """It waits in real time even in a simulation, whose own waits would let time pass."""
    run.listeners.append(wakeup.notify)
    while True:
        again = run.poll()
        if run.result is not None:
            return
        await wakeup.wait(None if again is None else (again - run.engine.now()) / 1e9)
