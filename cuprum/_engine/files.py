"""The files of a run. None is emptied until the run is about to start."""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from cuprum._engine.plan import FilePlan

_BINARY = getattr(os, "O_BINARY", 0)


class Withdrawn(Exception):
    """The run ended before it had started."""


def open_path(path: str, flags: int, withdrawn: Callable[[], bool]) -> int:
    """Open as usual, except that waiting for a FIFO's other end stops when the run does."""
    if sys.platform == "win32" or not _is_fifo(path):
        return os.open(path, flags | _BINARY, 0o666)
    import select

    while not withdrawn():
        try:
            descriptor = os.open(path, flags | os.O_NONBLOCK)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            time.sleep(0.01)
            continue
        poller = select.poll()
        poller.register(descriptor)
        while not poller.poll(10) and not withdrawn():
            pass
        os.set_blocking(descriptor, True)
        return descriptor
    raise Withdrawn


def _is_fifo(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False


class OutputFile:
    def __init__(self, plan: FilePlan, withdrawn: Callable[[], bool]) -> None:
        self.plan = plan
        self.target = os.path.realpath(plan.path)
        self._temporary: str | None = None
        self._created = False
        if plan.atomic:
            self.descriptor = self._open_temporary()
        else:
            self._created = not os.path.exists(plan.path)
            flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if plan.append else 0)
            self.descriptor = open_path(plan.path, flags, withdrawn)

    def _open_temporary(self) -> int:
        mode = None
        with suppress(FileNotFoundError):
            mode = os.stat(self.target).st_mode
        if mode is not None and not stat.S_ISREG(mode):
            raise OSError(errno.EINVAL, "only a regular file can be replaced atomically")
        path = os.path.join(os.path.dirname(self.target), f".cuprum-{os.urandom(8).hex()}.tmp")
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY
        descriptor = os.open(path, flags, 0o666 if mode is None else 0o600)
        self._temporary = path
        if mode is not None:
            with suppress(OSError):  # Some file systems have no modes.
                os.chmod(path, stat.S_IMODE(mode))
        return descriptor

    def begin(self) -> None:
        """Empty the file, now that nothing foreseeable can stop the run."""
        replaced = not self.plan.append and not self.plan.atomic
        if replaced and stat.S_ISREG(os.fstat(self.descriptor).st_mode):
            os.ftruncate(self.descriptor, 0)

    def commit(self) -> None:
        """Make an atomic file's new content durable, then visible."""
        if self._temporary is not None:
            os.fsync(self.descriptor)
            self._close()
            os.replace(self._temporary, self.target)
            self._temporary = None

    def close(self) -> None:
        """An atomic file that was not committed leaves no trace."""
        with suppress(OSError):
            self._close()
        if self._temporary is not None:
            with suppress(OSError):
                os.unlink(self._temporary)
            self._temporary = None

    def undo(self) -> None:
        """Nothing was spawned after all."""
        self.close()
        if self._created:
            with suppress(OSError):
                os.unlink(self.target)

    def _close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
