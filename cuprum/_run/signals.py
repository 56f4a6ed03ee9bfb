"""``handle_signals``: a signal to the host ends, or suspends, the runs of every thread."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType, TracebackType
from typing import Any

from cuprum._core.state import RunPhase
from cuprum._host import event_loops, native, signals
from cuprum._results.errors import Interrupted
from cuprum._run.run import Run, active_runs

if sys.platform != "win32":
    from cuprum._system.posix.suspension import suspended

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
_TYPED = (signal.SIGINT, getattr(signal, "SIGQUIT", None))


def handle_signals() -> AbstractContextManager[None]:
    """For the length of a block in the main thread, pass the host's signals on to every run.

    SIGINT, SIGTERM, SIGHUP and SIGQUIT end all runs gracefully, and a second signal kills them.
    The main thread gets ``KeyboardInterrupt`` or ``SystemExit(128 + number)``, and calls in other
    threads raise :class:`Interrupted`. Ctrl-Z suspends the runs with the host.
    """
    return SignalHandlers()


def _was_typed(number: int) -> bool:
    return number in _TYPED and signals.owns_the_keyboard()


class SignalHandlers:
    """One block. Only the main thread uses it, in the handlers and outside them."""

    def __init__(
        self, went_to_our_group: Callable[[int], bool] = _was_typed, always_forward: bool = False
    ) -> None:
        self.received: int | None = None
        self._went_to_our_group = went_to_our_group
        self._always_forward = always_forward
        self._previous: dict[int, Any] = {}
        self._raised = False
        self._latest = 0

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("handle_signals() works only in the main thread")
        handlers = dict.fromkeys(STOP_SIGNALS, self._stop) | {"SIGTSTP": self._suspend}
        try:
            for name, handler in handlers.items():
                number = getattr(signal, name, None)
                # None is a handler from C, which we could not put back.
                if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.getsignal(number)
                    signal.signal(number, handler)
        except BaseException:
            self._restore()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            # The reducer bounds this wait, and meanwhile a second signal can still kill.
            while self.received is not None and any(map(_is_ending, _runs())):
                native.time.sleep(0.005)
        finally:
            self._restore()
        if self.received is None or isinstance(error, type(_exception_for(self._latest))):
            return
        # An event loop may have ended first, or have passed the signal on in some other form.
        if not self._raised if error is None else _is_only_an_interruption(error):
            self._raise()

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is not None and self.received in signals.received:
            signals.received.remove(self.received)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        is_first = self.received is None
        self._latest = number
        if is_first:
            self.received = number
            signals.received.append(number)
        runs = _runs()
        shared = is_first and any(run.tree.shares_our_group() for run in runs)
        shared = shared and self._went_to_our_group(number)
        for run in runs:
            has_had_it = shared and run.tree.shares_our_group()
            run.stop_requests.on_host_signal(
                number, is_first=is_first, has_had_it=has_had_it, forward=self._always_forward
            )
        if not (is_first and event_loops.interrupt_soon(self._raise_if_still_due)):
            self._raise()

    def _raise(self) -> None:
        self._raised = True
        raise _exception_for(self._latest) from None

    def _raise_if_still_due(self) -> None:
        if not self._raised:
            self._raise()

    def _suspend(self, number: int, frame: FrameType | None) -> None:
        if sys.platform != "win32":
            # The terminal itself suspends the runs that share it.
            trees = [run.tree.native for run in _runs() if not run.tree.shares_our_group()]
            with suspended([tree for tree in trees if tree is not None]):
                try:
                    signal.signal(number, signal.SIG_DFL)
                    signal.raise_signal(number)
                finally:
                    signal.signal(number, self._suspend)


def _runs() -> list[Run]:
    return [run for run in active_runs.copy() if not run.tree.is_inherited and not run.is_done]


def _is_ending(run: Run) -> bool:
    """One whose spawn is stuck in another thread is finished without being done."""
    return run.stop_requests.has_passed_host_signal_on and run.state.phase is not RunPhase.FINISHED


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _is_only_an_interruption(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_only_an_interruption, error.exceptions))
    return isinstance(error, KeyboardInterrupt | Interrupted)
