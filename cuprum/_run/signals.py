"""``handle_signals``: a signal to the user's program ends, or suspends, the runs of every thread.

Python runs a signal handler on the main thread, between any two bytecodes, while other threads go
on starting and ending runs. So the handlers here take no lock, since the code that they have
interrupted might hold it. They stop a run by sending a request to its supervisor.
"""

import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from cuprum._core.state import RunPhase
from cuprum._host import event_loops, native, signals
from cuprum._host.threads import in_main_thread
from cuprum._results.errors import Interrupted
from cuprum._run.run import Run, active_runs

if sys.platform != "win32":
    from cuprum._system.posix.suspension import suspended

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
_TYPED = (signal.SIGINT, getattr(signal, "SIGQUIT", None))
"""The stop signals that a key can send: Ctrl-C, and Ctrl-Backslash where there is one."""


def handle_signals() -> AbstractContextManager[None]:
    """Pass your program's signals on to the runs of every thread, during a ``with`` block.

    Enter the block in the main thread. SIGINT, SIGTERM, SIGHUP and SIGQUIT then stop all runs
    gracefully, and a second signal kills them. The main thread gets ``KeyboardInterrupt`` or
    ``SystemExit(128 + number)``, and calls in other threads raise :class:`Interrupted`. Ctrl-Z
    suspends the runs together with your program.
    """
    return SignalHandlers()


def _was_typed(number: int) -> bool:
    """Guess whether the signal came from the keyboard, and so went to our whole process group."""
    return number in _TYPED and signals.is_in_foreground()


class SignalHandlers:
    """One ``handle_signals`` block. Only the main thread and its signal handlers use it."""

    def __init__(
        self, went_to_our_group: Callable[[int], bool] = _was_typed, always_forward: bool = False
    ) -> None:
        """The command line gives both arguments, and ``handle_signals`` uses the defaults.

        ``went_to_our_group`` says whether a signal was sent to our whole process group, in which
        case the runs in that group have had it already. ``always_forward`` passes the signal itself
        on even to a run that has a ``stop_signal`` of its own.
        """
        self.received: int | None = None
        """The first stop signal that came during the block."""
        self._went_to_our_group = went_to_our_group
        self._always_forward = always_forward
        self._previous: dict[int, Any] = {}
        """The handlers that we have replaced, by signal number."""
        self._raised = False
        """Whether we have raised an exception in the main thread for a signal."""
        self._latest = 0
        """The most recent stop signal, which decides what that exception is."""

    def __enter__(self) -> None:
        if not in_main_thread():
            raise RuntimeError("handle_signals() works only in the main thread")
        handlers = dict.fromkeys(STOP_SIGNALS, self._stop) | {"SIGTSTP": self._suspend}
        try:
            for name, handler in handlers.items():
                number = getattr(signal, name, None)
                # An ignored signal stays ignored, as under nohup. None stands for a handler that
                # was installed from C, which we could not put back.
                if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.getsignal(number)
                    signal.signal(number, handler)
        except BaseException:
            self._restore()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            # Let the runs that the signal is stopping end before the program goes on to exit. Their
            # own deadlines bound this wait. Our handlers are still in place meanwhile, so a second
            # signal can kill the runs.
            while self.received is not None and any(map(_is_ending, _runs())):
                native.time.sleep(0.005)
        finally:
            self._restore()
        if self.received is None or isinstance(error, type(_exception_for(self._latest))):
            return
        # A signal came, but the block is not ending with that signal's exception. We raise it here
        # in two cases. An event loop may have ended before it made the call that raises. Or the
        # signal may have come out in another form, such as trio's KeyboardInterrupt for SIGTERM.
        if not self._raised if error is None else _is_only_an_interruption(error):
            self._raise()

    def _restore(self) -> None:
        """Put the previous handlers back, and let other threads start runs again."""
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self.received is not None and self.received in signals.received:
            signals.received.remove(self.received)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        """The handler of the stop signals: pass the signal to every run, and then raise."""
        is_first = self.received is None
        self._latest = number
        if is_first:
            self.received = number
            signals.received.append(number)
        # This races with ``Run.begin`` in other threads. We add to ``signals.received`` and then
        # read the active runs, whereas a run joins those and then reads ``signals.received``. So
        # either we see the run and stop it, or it sees the signal and does not start. If either
        # side swapped its two steps, a run could start and never be told.
        runs = _runs()
        shared = is_first and any(run.tree.shares_our_group() for run in runs)
        shared = shared and self._went_to_our_group(number)
        for run in runs:
            was_delivered = shared and run.tree.shares_our_group()
            run.stop_requests.on_program_signal(
                number, is_first=is_first, was_delivered=was_delivered, forward=self._always_forward
            )
        # An exception at an arbitrary point could corrupt a running event loop, so the first signal
        # asks the loop to raise at a safe point. A later signal raises at once, since the loop may
        # be stuck.
        if not (is_first and event_loops.interrupt_soon(self._raise_if_still_due)):
            self._raise()

    def _raise(self) -> None:
        self._raised = True
        raise _exception_for(self._latest) from None

    def _raise_if_still_due(self) -> None:
        """Raise from the event loop, unless a later signal or ``__exit__`` has already."""
        if not self._raised:
            self._raise()

    def _suspend(self, number: int, frame: FrameType | None) -> None:
        """The handler of Ctrl-Z: suspend the runs and ourselves, and resume them when we wake."""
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
    """The runs that a signal applies to: those of this process that are not yet done."""
    return [run for run in active_runs() if not run.is_done]


def _is_ending(run: Run) -> bool:
    """Whether the run has been told of the signal, and has still to finish.

    We ask for the reducer's phase, and not for ``is_done``. A run whose spawn is stuck in another
    thread can be finished without being done, and we must not wait for that spawn.
    """
    was_told = run.stop_requests.has_passed_program_signal_on
    return was_told and run.state.phase is not RunPhase.FINISHED


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _is_only_an_interruption(error: BaseException) -> bool:
    """Whether the error, or each error in a group, says no more than that a signal came."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_only_an_interruption, error.exceptions))
    return isinstance(error, KeyboardInterrupt | Interrupted)
