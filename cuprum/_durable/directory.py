"""A durable run's directory, which its monitor writes and any number of processes read.

It is a stored format, which every later release has to open. The manual describes it. Three rules
let the readers do without any lock of their own:

- The monitor creates ``run.json`` exclusively, so of two that submit at once only one goes on.
- It locks that file before it fills it, and the lock lasts until the monitor and its watcher have
  both gone. So a whole ``run.json`` that is not locked belongs to a run that is over.
- It renames ``result.json`` into place before it exits. So a reader that finds no lock, and after
  that no result, knows that none will ever come.

Both sides go through a descriptor of the directory. A run therefore survives being moved, and a
reader never mixes the files of two runs that had the same path.
"""

import errno
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import Any

from cuprum._command import arguments
from cuprum._results.errors import CuprumError, RunExists, RunNotFound
from cuprum._system.engines import current_engine

if sys.platform != "win32":
    import fcntl

FORMAT, VERSION = "cuprum-run", 1
RUN, RESULT, STOP = "run.json", "result.json", "stop"
FIRST_LOGS = ("stdout.log", "stderr.log")
_UNFINISHED_RESULT = "result.tmp"
_ROOM_FOR_RESULT = 64 << 10
_LONGEST_CLAIM = 5
"""The seconds that a reader allows a monitor between creating ``run.json`` and filling it."""


def refuse_where_unavailable(function: str) -> None:
    if sys.platform == "win32":
        raise ValueError(f"{function} is not available on Windows")
    if not current_engine().threaded:
        raise ValueError(f"{function} does not work under simulate: its run is in another process")


def checked_path(directory: object) -> str:
    """Links are resolved now, since a deploy may point one elsewhere while the run goes on."""
    if not (path := arguments.path("directory", directory)):
        raise ValueError("directory is empty")
    return os.path.realpath(path)


class Directory:
    """An open directory, for one thread."""

    def __init__(self, path: str) -> None:
        self.path = path
        if sys.platform != "win32":
            self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        else:
            self._descriptor = -1

    def open(self, name: str, flags: int = os.O_RDONLY) -> FileIO:
        descriptor = os.open(name, flags, 0o600, dir_fd=self._descriptor)
        return FileIO(descriptor, "r" if flags == os.O_RDONLY else "w")

    def create(self, name: str) -> FileIO:
        return self.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL)

    def names(self) -> list[str]:
        return os.listdir(self._descriptor)

    def status(self, name: str) -> os.stat_result:
        return os.stat(name, dir_fd=self._descriptor)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def rename(self, old: str, new: str) -> None:
        os.replace(old, new, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)

    def sync(self) -> None:
        with suppress(OSError):  # Some file systems cannot sync a directory.
            os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class DirectoryClaim:
    """The monitor's hold on a directory. It ends only with the process."""

    def __init__(self, path: str, description: dict[str, object]) -> None:
        """Make the directory this run's, or raise and leave it as it was."""
        os.makedirs(path, 0o700, exist_ok=True)
        self.directory = directory = Directory(path)
        self.id = os.urandom(16).hex()
        if (names := directory.names()) and RUN not in names:
            # It is not a RunExists, since the caller would go on to attach to nothing.
            reason = "A durable run needs a directory of its own, and this one is not empty"
            raise OSError(errno.ENOTEMPTY, reason, path)
        try:
            self.lock = directory.create(RUN)
        except FileExistsError:
            message = f"{path!r} already holds a run; attach to it, or choose another directory"
            raise RunExists(message, errno=errno.EEXIST, filename=path) from None
        try:
            self._fill({"format": FORMAT, "version": VERSION, "id": self.id, **description})
        except OSError as error:
            for name in (*FIRST_LOGS, _UNFINISHED_RESULT, RUN):
                directory.remove(name)
            raise OSError(error.errno, error.strerror, path) from None

    def _fill(self, header: dict[str, object]) -> None:
        if sys.platform != "win32":
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        for name in FIRST_LOGS:
            self.directory.create(name).close()
        # The logs may fill the disk, and that is just when the result has something to say.
        with self.directory.create(_UNFINISHED_RESULT) as reserved:
            _write_all(reserved, b" " * _ROOM_FOR_RESULT)
        _write_all(self.lock, _as_json(header))
        os.fsync(self.lock.fileno())
        self.directory.sync()

    def is_disowned(self) -> bool:
        """Whether ``run.json`` has been deleted, so that nobody can find or stop the run."""
        try:
            return not os.path.samestat(self.directory.status(RUN), os.fstat(self.lock.fileno()))
        except OSError as error:
            # A passing fault of the file system is no reason to end an hour's work.
            return error.errno == errno.ENOENT

    def is_asked_to_stop(self) -> bool:
        with suppress(OSError):
            self.directory.status(STOP)
            return True
        return False

    def publish(self, ending: dict[str, object]) -> None:
        """Store the result, and then make it and the logs survive a power cut.

        On a busy disk that takes seconds, for which no waiter should be kept. If the power fails
        meanwhile, a reader finds a file missing or too short, and reports the run as lost.
        """
        # We write over the reserved room. Emptying the file first would give that room away.
        with self.directory.open(_UNFINISHED_RESULT, os.O_WRONLY | os.O_CREAT) as file:
            _write_all(file, _as_json({"id": self.id, **ending}))
            file.truncate()
        self.directory.rename(_UNFINISHED_RESULT, RESULT)
        for name in self.directory.names():
            if name == RESULT or name.endswith(".log"):
                with suppress(FileNotFoundError), self.directory.open(name) as file:
                    os.fsync(file.fileno())
        self.directory.sync()


def _as_json(value: object) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def _write_all(file: FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


class View:
    """A reader's brief look at a directory that holds a run."""

    def __init__(self, directory: Directory, run_file: FileIO) -> None:
        self.directory = directory
        self._run_file = run_file
        self.header = self._read_header()

    def _read_header(self) -> dict[str, Any]:
        path, header = self.directory.path, None
        for _ in range(_LONGEST_CLAIM * 100):
            with suppress(ValueError):
                self._run_file.seek(0)
                header = json.loads(self._run_file.readall())
                break
            # Whoever has just lost the race to submit will attach, and the winner may be mid-claim.
            if time.time() - os.fstat(self._run_file.fileno()).st_mtime > _LONGEST_CLAIM:
                break
            time.sleep(0.01)
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise not_found(path, f"holds no run: its {RUN} is damaged, or is not cuprum's")
        if (version := header.get("version")) != VERSION:
            raise CuprumError(
                f"{path!r} holds a run in version {version!r} of the format, and this cuprum reads "
                f"only version {VERSION}; open it with a newer cuprum"
            )
        if not all(isinstance(header.get(key), str) for key in ("id", "command")):
            raise not_found(path, f"holds no run: its {RUN} is damaged")
        return header

    def is_alive(self) -> bool:
        # Readers ask for a shared lock, so that one reader never takes another for the monitor.
        try:
            if sys.platform != "win32":
                fcntl.flock(self._run_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def stored_result(self) -> bytes | None:
        with suppress(FileNotFoundError), self.directory.open(RESULT) as file:
            return file.readall()
        return None

    def ask_to_stop(self) -> None:
        self.directory.open(STOP, os.O_WRONLY | os.O_CREAT).close()


@contextmanager
def viewing(path: str) -> Iterator[View]:
    try:
        directory = Directory(path)
    except (FileNotFoundError, NotADirectoryError):
        raise not_found(path, "holds no run: there is no such directory") from None
    try:
        try:
            run_file = directory.open(RUN)
        except FileNotFoundError:
            raise not_found(path, f"holds no run: it has no {RUN}") from None
        with run_file:
            yield View(directory, run_file)
    finally:
        directory.close()


def not_found(path: str, what: str) -> RunNotFound:
    return RunNotFound(f"{path!r} {what}", errno=errno.ENOENT, filename=path)
