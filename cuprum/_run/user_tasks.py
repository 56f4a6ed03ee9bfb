"""The tasks in which the user's async code for a run is awaited: one for input, one for output.

That code may hang, so the task that waits for the run cannot await it. It has to stay free to see
the run end, and to cancel these tasks then.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from cuprum._engine.shared import SharedRun
from cuprum._host import event_loops
from cuprum._host.threads import AsyncWakeup
from cuprum._run.awaiting import Task, identity

_LONGEST_EXIT = 1_000_000_000
"""How many nanoseconds we wait for a cancelled task. The user's code in it may refuse to end."""


class UserTasks:
    """The tasks of one run, by name. Make this on the event loop's thread."""

    def __init__(self, shared: SharedRun, fail: Callable[[BaseException], None]) -> None:
        self.running: dict[str, Task] = {}
        self._identities: dict[str, object] = {}
        self._shared = shared
        self._fail = fail
        self._schedule = event_loops.scheduler()
        self._wait_until: dict[str, int] = {}
        """For each task that we have cancelled, when we give up waiting for it."""

    def start(self, name: str, work: Callable[[AsyncWakeup], Awaitable[None]]) -> None:
        """Start a task. Its wakeup is notified of all the run's news."""

        async def main(wakeup: AsyncWakeup) -> None:
            self._shared.listeners.append(wakeup.notify)
            try:
                self._identities[name] = identity()
                await work(wakeup)
            except BaseException as error:
                # A cancellation that is not ours has left the work half done, like any error.
                if name not in self._wait_until:
                    self._fail(error)
            finally:
                self._shared.listeners.remove(wakeup.notify)
                del self.running[name]
                self._shared.notify()

        self.running[name] = Task(main)

    def others(self) -> list[str]:
        """The tasks that are running, without the present one, which cannot wait for itself."""
        me = identity() if event_loops.in_task() else ()
        return [name for name in self.running.copy() if self._identities.get(name) != me]

    def cancel(self, now: int) -> int | None:
        """Cancel the other tasks. Return until when to wait for them, or None not to wait."""
        until = None
        for name in self.others():
            if name not in self._wait_until:
                self._wait_until[name] = now + _LONGEST_EXIT
                # If the run's owner has gone, it is a thread of ours that concludes the run.
                with suppress(RuntimeError, KeyError):  # The loop has closed, or the task ended.
                    self._schedule(self.running[name].cancel)
            if now < self._wait_until[name]:
                until = self._wait_until[name]
        return until
