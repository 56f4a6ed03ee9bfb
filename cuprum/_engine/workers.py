"""Worker threads for the calls that may block: spawning and searching."""

import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

from cuprum._engine.system import Callback


def join(thread: threading.Thread, seconds: float) -> bool:
    """Whether the thread is gone."""
    deadline = time.monotonic() + seconds
    thread.join(max(seconds, 0))
    # Python 3.12 returns just before the system's thread ends, and then warns of it at a fork.
    while sys.version_info[:2] == (3, 12) and os.path.exists(f"/proc/self/task/{thread.native_id}"):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.0001)
    return not thread.is_alive()


class Workers:
    """A queue of tasks, served by one thread, or by up to ``widest`` once tasks have to wait.

    Only the supervisor's thread drives it.
    """

    def __init__(self, name: str, widest: int) -> None:
        self._name = name
        self._widest = widest
        self._width = 0
        self._tasks: deque[Callback] = deque()
        self._wakeup: SimpleQueue[bool] | None = None
        self._threads: list[threading.Thread] = []
        self.begun = 0

    @property
    def waiting(self) -> int:
        return len(self._tasks)

    def submit(self, task: Callback) -> None:
        if self._wakeup is None:
            self._wakeup = self._new_shift()
        elif self._tasks and self._width < self._widest:
            with suppress(RuntimeError):  # No thread to be had: those at work will get to it.
                self._start(self._wakeup)
                self._width += 1
        self._tasks.append(task)
        self._wakeup.put(True)

    def relieve(self) -> None:
        """Leave the threads to the tasks that they are stuck in, and let a new one do the rest."""
        wakeup = self._new_shift()
        self.dismiss()
        self._wakeup = wakeup
        wakeup.put(True)

    def dismiss(self) -> None:
        """The threads end after their present tasks. The others stay queued."""
        wakeup, self._wakeup = self._wakeup, None
        if wakeup is not None:
            wakeup.put(False)

    def join(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        return all(join(thread, deadline - time.monotonic()) for thread in self._threads)

    def owns_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _new_shift(self) -> SimpleQueue[bool]:
        wakeup: SimpleQueue[bool] = SimpleQueue()
        self._start(wakeup)
        self._width = 1
        return wakeup

    def _start(self, wakeup: SimpleQueue[bool]) -> None:
        thread = threading.Thread(target=self._serve, args=(wakeup,), name=self._name, daemon=True)
        thread.start()
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]

    def _serve(self, wakeup: SimpleQueue[bool]) -> None:
        while wakeup.get():
            while self._wakeup is wakeup and self._do_one():
                pass
        wakeup.put(False)  # For the next thread of this shift.

    def _do_one(self) -> bool:
        try:
            task = self._tasks.popleft()
        except IndexError:
            return False
        self.begun += 1
        task()
        return True
