"""The files of a run. None is emptied until the run is about to start."""

import errno
import os
import stat
import sys
from collections.abc import Callable

from cuprum._engine.plan import FilePlan
from cuprum._host import native
from cuprum._host.files import is_readable, mode_of, status_of
from cuprum._host.signals import suppress_system_errors

_BINARY = getattr(os, "O_BINARY", 0)
_MOST_LINKS = 40
_ACCESS_ATTRIBUTES = ("system.posix_acl_access", "security.selinux")


class RunFile:
    """A file that a run reads or writes, on the caller's side."""

    def __init__(self, plan: FilePlan) -> None:
        self.plan = plan
        self.target = plan.path
        """Where the path leads, if it is a link."""
        self.file: native.OwnedFile | None = None
        self.set_temporary: Callable[[str, bool], None] = lambda path, exists: None
        """The system's method of that name, from the launch on."""
        self._temporary: str | None = None
        self.is_new = False
        """Whether we have created it."""

    def fileno(self) -> int:
        assert self.file is not None
        return self.file.fileno()

    def open(self) -> bool:
        """False if it is a FIFO whose other end is not yet open, and has to be tried again."""
        plan, mode = self.plan, mode_of(self.plan.path)
        if plan.stream == "stdin":
            if stat.S_ISDIR(mode):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            flags = os.O_RDONLY
        else:
            self.target = _without_last_link(plan.path)
            flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if plan.append else 0)
        if plan.atomic:
            self._open_temporary()
        elif sys.platform != "win32" and stat.S_ISFIFO(mode):
            return self._open_fifo(flags)
        else:
            self.is_new = not mode and plan.stream != "stdin"
            self._open_or_create(plan.path, flags, self.is_new)
        return True

    def _open(self, path: str, flags: int, mode: int = 0o666) -> None:
        descriptor = native.os.open(path, flags | _BINARY, mode)
        self.file = native.owned(descriptor, "w" if flags & os.O_WRONLY else "r")

    def _open_or_create(self, path: str, flags: int, is_new: bool) -> None:
        """A new file gets the stage's ``umask``, as it would if the stage had created it."""
        if sys.platform != "win32" and is_new and self.plan.umask is not None:
            mode = 0o666 & ~self.plan.umask
            self._open(path, flags, mode)
            with suppress_system_errors():  # Some file systems have no modes.
                os.fchmod(self.fileno(), mode)  # Our own umask may have taken more away.
        else:
            self._open(path, flags)

    def _open_temporary(self) -> None:
        old = status_of(self.target)
        if old is not None and not stat.S_ISREG(old.st_mode):
            raise OSError(errno.EINVAL, "only a regular file can be replaced atomically")
        name = f".cuprum-{os.urandom(8).hex()}.tmp"
        self._temporary = path = os.path.join(os.path.dirname(self.target), name)
        self.set_temporary(path, True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        if old is None:
            self._open_or_create(path, flags, is_new=True)
            return
        self._open(path, flags, 0o600)
        if sys.platform == "win32":
            with suppress_system_errors():
                os.chmod(path, stat.S_IMODE(old.st_mode))
        else:
            _copy_access(self.target, old, self.fileno())

    if sys.platform != "win32":

        def _open_fifo(self, flags: int) -> bool:
            try:
                if self.file is None:
                    self._open(self.plan.path, flags | os.O_NONBLOCK)
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
                return False
            # Opening it to read succeeds at once, and with no writer it would look empty.
            if not flags & os.O_WRONLY and not is_readable(self.fileno()):
                return False
            os.set_blocking(self.fileno(), not self.plan.relayed)  # A child expects it to block.
            return True

    def begin(self) -> None:
        """Empty an output file, now that nothing foreseeable can stop the run."""
        replaced = self.plan.stream != "stdin" and not self.plan.append and not self.plan.atomic
        if replaced and stat.S_ISREG(os.fstat(self.fileno()).st_mode):
            os.ftruncate(self.fileno(), 0)

    def sync(self) -> None:
        """Make an atomic file's new content durable. A full disk may only show now."""
        if self._temporary is not None and self.file is not None and not self.file.closed:
            os.fsync(self.fileno())
            self.file.close()

    def commit(self) -> None:
        """Put an atomic file in place, so that it stays there if the power fails."""
        if self._temporary is None or self.file is None:
            return
        self.sync()
        os.replace(self._temporary, self.target)
        if sys.platform != "win32":  # Windows cannot open a directory.
            _sync_directory(os.path.dirname(self.target))

    def close(self) -> None:
        """An atomic file that was not committed leaves no trace."""
        with suppress_system_errors():
            if self.file is not None:
                self.file.close()
        if self._temporary is not None:
            with suppress_system_errors():
                os.unlink(self._temporary)
            self.set_temporary(self._temporary, False)

    def undo(self) -> None:
        """Nothing was spawned after all."""
        self.close()
        with suppress_system_errors():
            if self.is_new:
                os.unlink(self.target)


if sys.platform != "win32":

    def _copy_access(path: str, old: os.stat_result, new: int) -> None:
        """Give a new file the owner, group and permissions of the old, as far as we may.

        This goes by descriptor, since the directory's owner could swap the name for a link.
        """
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress_system_errors():  # Only root can give a file away.
                os.fchown(new, owner, group)
        if sys.platform == "linux":
            for name in _ACCESS_ATTRIBUTES:
                with suppress_system_errors():
                    os.setxattr(new, name, os.getxattr(path, name))
        # The mode comes last, because a change of owner clears the set-id bits.
        mode, now = stat.S_IMODE(old.st_mode), os.fstat(new)
        if now.st_uid != old.st_uid:
            mode &= ~stat.S_ISUID
        if now.st_gid != old.st_gid:
            mode &= ~stat.S_ISGID
        with suppress_system_errors():  # Some file systems have no modes.
            os.fchmod(new, mode)


def _sync_directory(path: str) -> None:
    """A rename is a change to the directory, and is durable only once that has been synced."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # We may be allowed to write to it and not to read it, and not every file system can do it.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise


def _without_last_link(path: str) -> str:
    for _ in range(_MOST_LINKS):
        if not stat.S_ISLNK(mode_of(path, follow_links=False)):
            return path
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
