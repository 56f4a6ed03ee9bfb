"""Opens the files that a run's stdin, stdout and stderr are redirected to.

Opening an output file does not empty it. That is a separate step, just before the first spawn, so
that a run which is refused earlier leaves the old content alone.

An *atomic* file is written under a temporary name in the same directory. It replaces the real file
only when it is *committed*.
"""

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
    """One file that a run reads or writes. The caller's side opens, commits and closes it."""

    def __init__(self, plan: FilePlan) -> None:
        self.plan = plan
        self.target = plan.path
        """The path to write. If the given path is a symbolic link, this is where the link leads, so
        that an atomic write replaces the file and not the link."""
        self.file: native.OwnedFile | None = None
        self.set_temporary: Callable[[str, bool], None] = lambda path, exists: None
        """Registers a temporary file, to be removed if this program dies. The launch replaces this
        default with ``System.set_temporary``."""
        self._temporary: str | None = None
        self.is_new = False
        """True if the file did not exist until we opened it, so that ``undo`` has to remove it."""

    def fileno(self) -> int:
        assert self.file is not None
        return self.file.fileno()

    def open(self) -> bool:
        """Open the file without emptying it, and without blocking on a FIFO.

        Return False if it is a FIFO whose other side is not ready. The caller then tries again.
        """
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
        """Open the file. A new file gets the stage's ``umask``, as if the stage had created it."""
        if sys.platform != "win32" and is_new and self.plan.umask is not None:
            mode = 0o666 & ~self.plan.umask
            self._open(path, flags, mode)
            with suppress_system_errors():  # Some file systems have no modes.
                os.fchmod(self.fileno(), mode)  # Our own umask may have taken more away.
        else:
            self._open(path, flags)

    def _open_temporary(self) -> None:
        """Create the temporary file that will replace an atomic file, with the same permissions."""
        old = status_of(self.target)
        if old is not None and not stat.S_ISREG(old.st_mode):
            raise OSError(errno.EINVAL, "only a regular file can be replaced atomically")
        name = f".cuprum-{os.urandom(8).hex()}.tmp"
        self._temporary = path = os.path.join(os.path.dirname(self.target), name)
        # We register the file before we create it, so that it is removed whenever we die.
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
            # Opening a FIFO to read succeeds at once. With no writer yet, the child would read an
            # immediate end of file, so we wait until a writer has written or has come and gone.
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
        """Flush an atomic file's new content to disk, and close it. A full disk may only show
        now."""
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

    def is_committed(self) -> bool:
        """Whether the rename has happened. We ask the disk, since an exception from a signal
        handler could come between the rename and any note that we made of it."""
        return self._temporary is None or not os.path.lexists(self._temporary)

    def close(self) -> None:
        """Close the file. If it is atomic and was not committed, remove the temporary file."""
        with suppress_system_errors():
            if self.file is not None:
                self.file.close()
        if self._temporary is not None:
            with suppress_system_errors():
                os.unlink(self._temporary)
            self.set_temporary(self._temporary, False)

    def undo(self) -> None:
        """Close the file, and remove it if we created it. This is for a run that spawned
        nothing."""
        self.close()
        with suppress_system_errors():
            if self.is_new:
                os.unlink(self.target)


if sys.platform != "win32":

    def _copy_access(path: str, old: os.stat_result, new: int) -> None:
        """Give a new file the owner, group and permissions of the old, as far as we may.

        We change the new file through its descriptor, ``new``. If we used its name, whoever owns
        the directory could swap that name for a link, and have us change some other file.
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
    """Flush a directory to disk. Until then, a rename in it may be lost if the power fails."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # We may be allowed to write to the directory but not to open it for reading, and not every
        # file system can sync a directory.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise


def _without_last_link(path: str) -> str:
    """Follow symbolic links in the last part of the path. The file there need not exist."""
    for _ in range(_MOST_LINKS):
        if not stat.S_ISLNK(mode_of(path, follow_links=False)):
            return path
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
