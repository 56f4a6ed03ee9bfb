"""The POSIX System, with a watcher. The watcher itself uses the plain one."""

from cuprum._core.timeouts import soonest
from cuprum._engine.system import Callback
from cuprum._system.posix.system import PosixSystem
from cuprum._system.posix.watcher.process import Watcher


class WatchedSystem(PosixSystem):
    """A supervisor's thread makes and closes it. The watcher starts before the first child."""

    def __init__(self) -> None:
        super().__init__()
        self._watcher = Watcher(self._records, self._poller, self._null.fileno())
        self._watcher.keep_running()

    def poll(self, timeout: int | None) -> list[Callback]:
        return super().poll(soonest(timeout, self._watcher.keep_running()))

    def close(self) -> None:
        try:
            self._watcher.close()
        finally:
            super().close()
