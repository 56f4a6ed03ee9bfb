"""Real signals for the soak's main thread, with a handler that raises or makes a run."""

import contextvars
import logging
import os
import signal
import warnings
from contextlib import contextmanager, suppress

import cuprum
from cuprum.unittests.stress import frames, promises


class Alarm:
    """One signal. Its handler raises ``exception``, or without one calls ``run_sync``."""

    def __init__(self, delay, exception):
        self.exception = exception
        self.raised_at = None
        self.swallowed = False
        self.is_in_observer = False
        self.nested_error = None
        self._delay = delay
        self._armed = False

    def __repr__(self):
        what = f"raises {self.exception!r} at {self.raised_at}" if self.exception else "runs echo"
        return f"a signal after {self._delay:.5f} s whose handler {what}"

    @contextmanager
    def armed(self):
        signal.signal(signal.SIGALRM, self._handle)
        self._armed = True
        signal.setitimer(signal.ITIMER_REAL, self._delay)
        try:
            yield
        finally:
            self._armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            # Else the handler would keep its exception, and so the files of every frame in it.
            signal.signal(signal.SIGALRM, lambda number, frame: None)
            # A pty's spawn runs logging's fork hooks, and the exception may have cut one short.
            with suppress(RuntimeError):
                logging._lock.release()
            # From Python 3.14, the same goes for the lock that ``Popen`` takes to read PATH.
            with suppress(AttributeError, RuntimeError):
                warnings._release_lock()

    def _handle(self, number, frame):
        if not self._armed:
            return
        if self.exception is None:
            try:
                # In a context of its own, so that its events do not mix with those of the case.
                contextvars.Context().run(_nested_run)
            except Exception as error:
                self.nested_error = error
        elif _is_the_librarys_to_handle(frame):
            self.raised_at = " < ".join(
                f"{os.path.basename(each.f_code.co_filename)}:{each.f_lineno}"
                for each in list(frames.outwards(frame))[:5]
            )
            names = {each.f_code.co_name for each in frames.outwards(frame)}
            self.is_in_observer = "_publish" in names
            raise self.exception


def _nested_run():
    events = []
    with cuprum.scope(observe=events.append):
        result = cuprum.run_sync(["echo", "nested"])
    promises.require(result.stdout == "nested\n", f"the nested run gave {result!r}")
    promises.require(promises.results_in(events) == [result], f"its events were {events}")


def _is_the_librarys_to_handle(frame):
    if frames.before_a_block_is_guarded(frame):
        return False
    # The collector is closing a block of the "dropped" case. There an exception has no caller.
    if any(each.f_code.co_qualname == "dropped.<locals>.hold" for each in frames.outwards(frame)):
        return False
    for each in frames.outwards(frame):
        if frames.in_library(each.f_code.co_filename):
            return True
        if frames.in_tests(each.f_code.co_filename):
            return False
    return False
