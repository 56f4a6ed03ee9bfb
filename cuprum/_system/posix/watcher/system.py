"""The POSIX System, with a watcher. The watcher itself uses the plain one."""

import sys

from cuprum._core.timeouts import soonest
from cuprum._engine.plan import Plan
from cuprum._host import forks
from cuprum._host.callbacks import Callback
from cuprum._host.wakeup import LockWakeup
from cuprum._system.posix.system import PosixSystem
from cuprum._system.posix.tree import PosixTree
from cuprum._system.posix.watcher.process import Watcher


class WatchedSystem(PosixSystem):
    """A supervisor's thread makes and closes it. The watcher starts before the first child.

    The watcher usually stays for as long as the supervisor, which ``atexit`` retires. But a
    worker of ``multiprocessing`` ends by ``os._exit``, or by its pool's SIGTERM the moment that its
    task is done. An idle watcher would be orphaned, and stay as a zombie under a pid 1 that reaps
    nothing. So in a worker it is there only while it has something to watch.
    """

    def __init__(self) -> None:
        super().__init__()
        self._watcher = Watcher(self._records, self._held, self._poller, self._null.fileno())
        self._waiting: set[LockWakeup] = set()
        """The callers that wait for the watcher to be started or stopped."""
        self._review_watcher()

    def poll(self, timeout: int | None) -> list[Callback]:
        return super().poll(soonest(timeout, self._review_watcher()))

    def new_tree(self, plan: Plan, ends: list[int]) -> PosixTree:
        tree = super().new_tree(plan, ends)
        self._wait_for_review()
        return tree

    def set_temporary(self, path: str, exists: bool) -> None:
        is_change = exists != (path in self._temporaries)
        super().set_temporary(path, exists)
        if is_change:
            self._wait_for_review()

    def close(self) -> None:
        try:
            self._watcher.stop()
        finally:
            super().close()

    def forget(self, ends: list[int]) -> None:
        self._watcher.forget()
        super().forget(ends)

    def _forget_tree(self, run_id: str, ends: list[int]) -> None:
        super()._forget_tree(run_id, ends)
        if _is_worker():
            self._review_watcher()  # Now, since the caller is about to hear that its run is over.

    def _review_watcher(self) -> int | None:
        """Start or stop it, on the supervisor's thread. It returns how soon to call again."""
        # This races with callers, each of which adds its tree and then joins ``_waiting``. We copy
        # the waiters before we look at the trees. In the other order, a caller that came in
        # between would be released unseen, and would go on to spawn with no watcher.
        waiting, retry_in = self._waiting.copy(), None
        if self._trees or self._temporaries or not _is_worker():
            retry_in = self._watcher.keep_running()
        else:
            self._watcher.stop()
        for caller in waiting:
            self._waiting.remove(caller)
            caller.notify()
        return retry_in

    def _wait_for_review(self) -> None:
        if _is_worker():
            reviewed = LockWakeup()
            self._waiting.add(reviewed)
            self.wake()
            forks.wait_briefly(lambda: reviewed.wait(None))


def _is_worker() -> bool:
    """A worker has imported ``multiprocessing`` already, so we need not pay for importing it."""
    parent_process = getattr(sys.modules.get("multiprocessing"), "parent_process", None)
    return parent_process is not None and parent_process() is not None
