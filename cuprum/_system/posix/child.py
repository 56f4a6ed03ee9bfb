"""One stage: signals to its group, and its exit."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from cuprum._engine.system import Callback, Exit
from cuprum._system.posix.exits import ExitWatch
from cuprum._system.posix.lifeline import Lifeline, Lifelines


class PosixChild:
    def __init__(
        self,
        pid: int,
        leads_group: bool,
        exits: ExitWatch,
        lifeline: Lifeline,
        lifelines: Lifelines,
        before_signal: Callable[["PosixChild"], None],
    ) -> None:
        self.pid = pid
        self.leads_group = leads_group
        """False on the user's terminal, where it shares the caller's group."""
        self.reaped_at: float | None = None
        self._exits = exits
        self._before_signal = before_signal
        self._lifeline: Lifeline | None = lifeline
        self._lifelines = lifelines
        self._lingers = True

    def watch(self, callback: Callback) -> None:
        self._exits.add(self.pid, callback)

    def reap(self) -> Exit | None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # The host ignores SIGCHLD, or reaped it for us.
            returncode = None
        else:
            if not pid:
                return None
            returncode = os.waitstatus_to_exitcode(status)
        self.reaped_at = time.monotonic()
        self._exits.remove(self.pid)
        self._lingers = not self.leads_group or _group_exists(self.pid)
        return Exit(returncode, self._lingers)

    def disown(self) -> None:
        if self._lifeline is not None:
            self._lifeline.untie()

    def release(self) -> None:
        lifeline, self._lifeline = self._lifeline, None
        if lifeline is None:
            return
        if self._lingers:
            lifeline.cut()
        else:
            self._lifelines.give_back(lifeline)

    def terminate(self, number: int) -> None:
        self._signal_tree(number)
        self.send(signal.SIGCONT)

    def kill(self) -> None:
        self._signal_tree(signal.SIGKILL)

    def _signal_tree(self, number: int) -> None:
        try:
            self._before_signal(self)
        finally:
            self.send(number)

    def send(self, number: int) -> None:
        # EPERM: the child changed user, or (on macOS) its group holds only zombies.
        with suppress(ProcessLookupError, PermissionError):
            (os.killpg if self.leads_group else os.kill)(self.pid, number)
        self._exits.expect_exit()


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return True
