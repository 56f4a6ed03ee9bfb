"""A durable run's directory, which its monitor writes and any number of processes read.

The *monitor* is the process that supervises the run. It *claims* the directory, which makes it that
run's and no other's, with a :class:`DirectoryClaim`. A *reader* is any process that has a
``DurableRun``, and opens the directory as a :class:`View`. The layout is a stored format, which
every later release has to be able to open, and the manual describes it. These are its files:

- ``run.json``, the *header*, says which run this is.
- ``stdout.log`` and the other logs hold the output. See ``logs.py``.
- ``result.json`` appears when the run has ended. Until then, ``result.tmp`` reserves room for it.
- ``stop`` is an empty file that a reader creates to ask the monitor to stop the run.

Monitors and readers have no other way to talk, and any of them may be killed at any moment. Three
rules keep them consistent, without a reader ever waiting for a lock:

- The monitor creates ``run.json`` with ``O_EXCL``. If two programs submit to one directory at once,
  only one of their monitors goes on.
- The monitor locks that file before it writes the header, and the lock lasts until the monitor and
  its watcher have both exited. So a complete ``run.json`` that is not locked belongs to a run that
  is over. If the header came first, a reader could take a run that was starting for a dead one.
- The monitor renames ``result.json`` into place before it exits, so no reader sees half of it. A
  reader that finds no lock, and after that no result, knows that no result will ever come.

Both sides reach the files through a descriptor of the directory, and not by path. A run therefore
survives being moved, and a reader never mixes the files of two runs that had the same path.
"""

import errno
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from io import FileIO
from typing import Any

from cuprum._command import arguments
from cuprum._host import native
from cuprum._results.errors import CuprumError, RunExists, RunNotFound
from cuprum._system.engines import current_engine

if sys.platform != "win32":
    import fcntl

FORMAT, VERSION = "cuprum-run", 1
RUN, RESULT, STOP = "run.json", "result.json", "stop"
FIRST_LOGS = ("stdout.log", "stderr.log")
_UNFINISHED_RESULT = "result.tmp"
_ROOM_FOR_RESULT = 64 << 10
_SECONDS_TO_CLAIM = 5
"""How long a reader allows a monitor between creating ``run.json`` and writing the header."""


def refuse_where_unavailable(function: str) -> None:
    """Raise on Windows and in a simulation. ``function`` names the call, for the message."""
    if sys.platform == "win32":
        raise ValueError(f"{function} is not available on Windows")
    if not current_engine().threaded:
        raise ValueError(f"{function} does not work under simulate: its run is in another process")


def checked_path(directory: object) -> str:
    """Check the ``directory`` argument, and return its absolute path with no symbolic links.

    Links are resolved now, since a deployment may point one elsewhere while the run goes on.
    """
    if not (path := arguments.path("directory", directory)):
        raise ValueError("directory is empty")
    return os.path.realpath(path)


class Directory:
    """An open directory, whose files are reached through its descriptor. It is for one thread."""

    def __init__(self, path: str) -> None:
        self.path = path
        # Windows lacks the flag, and never gets here.
        self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECTORY", 0))

    def open(self, name: str, flags: int = os.O_RDONLY) -> FileIO:
        """The file closes by itself once nothing refers to it."""
        descriptor = os.open(name, flags, 0o600, dir_fd=self._descriptor)
        return native.owned(descriptor, "r" if flags == os.O_RDONLY else "w")

    def create(self, name: str) -> FileIO:
        """Create a file to append to. Raise ``FileExistsError`` if there is one already."""
        return self.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL)

    def names(self) -> list[str]:
        return os.listdir(self._descriptor)

    def status(self, name: str) -> os.stat_result:
        return os.stat(name, dir_fd=self._descriptor)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class DirectoryClaim(Directory):
    """The monitor's ownership of a directory, and the operations that only the monitor may do.

    A claim is never released. Its lock goes when the monitor and its watcher have exited.
    """

    def __init__(self, path: str, description: dict[str, object]) -> None:
        """Make the directory this run's, or raise and leave it as it was."""
        os.makedirs(path, 0o700, exist_ok=True)
        super().__init__(path)
        self.id = os.urandom(16).hex()
        if (names := self.names()) and RUN not in names:
            # This is not a RunExists, since a caller that caught one would go on to attach, and
            # there is no run to attach to.
            reason = "A durable run needs a directory of its own, and this one is not empty"
            raise OSError(errno.ENOTEMPTY, reason, path)
        try:
            self.lock = self.create(RUN)
        except FileExistsError:
            message = f"{path!r} already holds a run; attach to it, or choose another directory"
            raise RunExists(message, errno=errno.EEXIST, filename=path) from None
        try:
            self._fill({"format": FORMAT, "version": VERSION, "id": self.id, **description})
        except OSError as error:
            # ``run.json`` is removed last, since it keeps other monitors out. If it went first, a
            # monitor that had already listed the directory could claim it, and we would remove that
            # monitor's files.
            for name in (*FIRST_LOGS, _UNFINISHED_RESULT, RUN):
                self.remove(name)
            raise OSError(error.errno, error.strerror, path) from None

    def _fill(self, header: dict[str, object]) -> None:
        """Lock ``run.json``, create the other files, and then write the header.

        The header comes last because readers wait for it. Once a reader can parse the header, it
        can rely on the lock having been taken and on the first logs being there.
        """
        if sys.platform != "win32":
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        for name in FIRST_LOGS:
            self.create(name).close()
        # Reserve room for the result. The logs may fill the disk, and the result is then the only
        # way to say so.
        with self.create(_UNFINISHED_RESULT) as reserved:
            _write_all(reserved, b" " * _ROOM_FOR_RESULT)
        _write_all(self.lock, _as_json(header))
        self._sync([RUN])

    def is_disowned(self) -> bool:
        """Whether ``run.json`` was deleted or replaced, so that nobody can find or stop the run."""
        try:
            return not os.path.samestat(self.status(RUN), os.fstat(self.lock.fileno()))
        except OSError as error:
            # Any other error may be temporary, and is no reason to end an hour's work.
            return error.errno == errno.ENOENT

    def is_asked_to_stop(self) -> bool:
        return os.access(STOP, os.F_OK, dir_fd=self._descriptor)

    def publish(self, ending: dict[str, object]) -> None:
        """Store the result, and then sync it and the logs to disk so that they survive a power cut.

        On a busy disk the sync takes seconds. So we rename the result into place first, and no
        waiter is kept for that long. If the power fails in between, a reader finds a file missing
        or too short, and reports the run as lost.
        """
        # We write over the reserved room. Emptying the file first would give that room away.
        with self.open(_UNFINISHED_RESULT, os.O_WRONLY | os.O_CREAT) as file:
            _write_all(file, _as_json({"id": self.id, **ending}))
            file.truncate()
        here = self._descriptor
        os.replace(_UNFINISHED_RESULT, RESULT, src_dir_fd=here, dst_dir_fd=here)
        self._sync([name for name in self.names() if name == RESULT or name.endswith(".log")])

    def _sync(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError), self.open(name) as file:
                os.fsync(file.fileno())
        with suppress(OSError):  # Some file systems cannot sync a directory.
            os.fsync(self._descriptor)


def _as_json(value: object) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def _write_all(file: FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


class View:
    """A reader's access to a directory that holds a run. Get one from :func:`viewing`.

    A view lasts for one operation, such as one poll, so that a ``DurableRun`` keeps nothing open.
    """

    def __init__(self, directory: Directory, run_file: FileIO) -> None:
        self.directory = directory
        self._run_file = run_file
        self.header = self._read_header()

    def _read_header(self) -> dict[str, Any]:
        """Parse and check ``run.json``. If a monitor is still claiming it, wait for the header."""
        path, header = self.directory.path, None
        for _ in range(_SECONDS_TO_CLAIM * 100):
            with suppress(ValueError):
                self._run_file.seek(0)
                header = json.loads(self._run_file.readall())
                break
            # The header is empty or incomplete. A program that has just lost the race to submit
            # will attach at once, and the winning monitor may not have written it yet. But if the
            # file is old, its monitor died or the file is damaged.
            if time.time() - os.fstat(self._run_file.fileno()).st_mtime > _SECONDS_TO_CLAIM:
                break
            time.sleep(0.01)
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise _not_found(path, f"holds no run: its {RUN} is damaged, or is not cuprum's")
        if (version := header.get("version")) != VERSION:
            raise CuprumError(
                f"{path!r} holds a run in version {version!r} of the format, and this cuprum reads "
                f"only version {VERSION}; open it with a newer cuprum"
            )
        if not all(isinstance(header.get(key), str) for key in ("id", "command")):
            raise _not_found(path, f"holds no run: its {RUN} is damaged")
        return header

    def is_alive(self) -> bool:
        """Whether the monitor or its watcher still holds the lock on ``run.json``."""
        # If we get the lock, we hold it until the view is closed. It is a shared lock, so another
        # reader gets it too, and does not mistake us for the monitor.
        try:
            if sys.platform != "win32":
                fcntl.flock(self._run_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def stored_result(self) -> bytes | None:
        """The content of ``result.json``, or None if there is no such file."""
        with suppress(FileNotFoundError), self.directory.open(RESULT) as file:
            return file.readall()
        return None

    def ask_to_stop(self) -> None:
        self.directory.open(STOP, os.O_WRONLY | os.O_CREAT).close()


@contextmanager
def viewing(path: str, run_id: str | None = None) -> Iterator[View]:
    """Open the run in that directory for the length of a block, or raise ``RunNotFound``.

    With ``run_id``, also check that the directory has not been emptied and used for another run.
    """
    with ExitStack() as stack:
        try:
            directory = stack.enter_context(closing(Directory(path)))
            run_file = stack.enter_context(directory.open(RUN))
        except (FileNotFoundError, NotADirectoryError):
            what = f"holds no run: there is no such directory, or it has no {RUN}"
            raise _not_found(path, what) from None
        view = View(directory, run_file)
        if run_id not in (None, view.header["id"]):
            raise _not_found(path, "no longer holds this run, but another")
        yield view


def _not_found(path: str, what: str) -> RunNotFound:
    return RunNotFound(f"{path!r} {what}", errno=errno.ENOENT, filename=path)
