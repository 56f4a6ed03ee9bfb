"""Questions about the descriptors that a stage is given, and ways for it to open them by name."""

import errno
import os
import stat

from cuprum._engine.errors import CannotStart, SpawnFailure
from cuprum._host import native
from cuprum._host.files import nameless_file
from cuprum._host.system_errors import suppress_system_errors
from cuprum._system.posix.pipes import duplicate


def has_reader(write_end: int) -> bool:
    """Whether any process still has the pipe's other end open."""
    poller = native.select.poll()
    poller.register(write_end, native.select.POLLOUT)
    # Linux reports a pipe with no reader as an error, and macOS as a hang-up.
    unread = native.select.POLLERR | native.select.POLLHUP
    return not any(events & unread for _, events in poller.poll(0))


def data_file(data: bytes, ends: list[int]) -> int:
    """A file that holds ``data`` and has no name. Its descriptor is added to ``ends``."""
    with nameless_file("data") as file:
        os.fchmod(file.fileno(), 0o600)  # ssh-keygen refuses a key that others could read.
        with open(file.fileno(), "wb", closefd=False) as writer:
            writer.write(data)
            writer.seek(0)
        return duplicate(file.fileno(), ends)


def path_of(end: int) -> str:
    """Some minimal systems, such as AWS Lambda, have ``/proc`` and no ``/dev/fd``."""
    for path in (f"/dev/fd/{end}", f"/proc/self/fd/{end}"):
        if os.access(path, os.F_OK):
            return path
    reason = (
        f"as_file needs /dev/fd/{end}, which does not exist; on FreeBSD, mount fdescfs on /dev/fd, "
        "and on Linux, mount /proc"
    )
    raise CannotStart(SpawnFailure.OTHER, reason, errno.ENOTSUP, None)


def let_user_open(end: int, user: int) -> None:
    """Linux checks permissions again when a process opens ``/dev/stdout`` or ``/dev/fd/N``."""
    with suppress_system_errors():  # Then we cannot change user either, and the spawn will say so.
        if stat.S_ISFIFO(os.fstat(end).st_mode):
            # The stages at a pipe's two ends may run as different users. It has no name, so only
            # a process that holds it can make use of this mode.
            os.fchmod(end, 0o666)
        else:
            os.fchown(end, user, -1)
