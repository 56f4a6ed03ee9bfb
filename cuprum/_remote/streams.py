"""A remote stage's three streams on our side, between the stage's own descriptors and the client's.

The stage's descriptors may be anything that the caller gave us, and may be shared with other
processes. So they cannot be made non-blocking, and the supervisor must not touch them.
"""

import fcntl
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakSet

from cuprum._core.remote import STDERR
from cuprum._host import native
from cuprum._remote.protocol import Splitter

BLOCK = 64 << 10
_READ_SIZE = 256 << 10
_LARGEST_FRAME = 4 << 20
_SLOW_FRAME = 500_000_000
_QUOTED_BYTES = 8000

_open_files: WeakSet[native.OwnedFile] = WeakSet()


def own(descriptor: int, mode: str) -> native.OwnedFile:
    file = native.owned(descriptor, mode)
    _open_files.add(file)
    return file


def own_copy(descriptor: int | None, mode: str) -> native.OwnedFile | None:
    return None if descriptor is None else own(os.dup(descriptor), mode)


def own_pipe() -> tuple[native.OwnedFile, native.OwnedFile]:
    read_end, write_end = native.os.pipe()
    return own(read_end, "r"), own(write_end, "w")


def _close_in_forked_child() -> None:
    """A copy of a client's stdin would keep the remote side from noticing our death."""
    for file in list(_open_files):
        with suppress(OSError):
            file.close()


os.register_at_fork(after_in_child=_close_in_forked_child)


def grow(pipe: native.OwnedFile) -> None:
    """For a pipe that has filled up, and so is worth its share of the user's pipe buffers."""
    with suppress(AttributeError, OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _READ_SIZE)


def block_sigpipe() -> None:
    """For each of our threads. The host may have restored that signal's default."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


class InputFrames:
    """Collects the stage's input into frames. For the connection's thread.

    Only one frame is under way at a time, so that a stop never waits behind input that the program
    is not reading. Meanwhile the next one grows. Large frames are quicker, but on a slow network a
    stop would wait behind one in transit, so their size follows how soon they are taken.
    """

    def __init__(self) -> None:
        self.source: native.OwnedFile | None = None
        """None once it has ended, or if there is no input."""
        self.taken = 0
        self._waiting = bytearray()
        self._most = 4 * BLOCK
        self._sent: tuple[int, int] | None = None
        """When the frame that is under way was sent, and its size."""
        self._is_end_sent = False

    @property
    def has_room(self) -> bool:
        return self.source is not None and len(self._waiting) < self._most

    def read(self) -> None:
        assert self.source is not None
        with suppress(BlockingIOError):
            if data := native.os.read(self.source.fileno(), _READ_SIZE):
                self._waiting += data
            else:
                self.close()

    def put_first(self, data: bytes) -> None:
        self._waiting[:0] = data

    def next_frame(self, now: int) -> list[bytes | bytearray]:
        """Its parts, or none if no frame is due."""
        if self._sent is not None or self._is_end_sent:
            return []
        if not self._waiting:
            self._is_end_sent = self.source is None
            return [b"end\n"] * self._is_end_sent
        # The remote side copies it as so many equal blocks.
        block = min(len(self._waiting), BLOCK)
        count = len(self._waiting) // block
        data, self._waiting = self._waiting, self._waiting[block * count :]
        del data[block * count :]
        self._sent = now, len(data)
        return [b"input %d %d\n" % (block, count), data]

    def on_taken(self, now: int) -> None:
        if self._sent is not None:
            (sent_at, size), self._sent = self._sent, None
            self.taken += size
            most = size // 2 if now - sent_at > _SLOW_FRAME else max(self._most, size * 2)
            self._most = min(max(most, BLOCK), _LARGEST_FRAME)

    def close(self) -> None:
        if self.source is not None:
            self.source.close()
            self.source = None


class OutputCopier:
    """Copies one of the client's streams to the stage's own, less the reports, in its own thread.

    A write may block for as long as its reader likes, which holds the remote program back.
    """

    def __init__(
        self,
        stream: int,
        token: str,
        source: native.OwnedFile,
        target: native.OwnedFile | None,
        post: Callable[[int, list[str] | Exception], None],
    ) -> None:
        """``post`` is given the stream with each report, or with an error."""
        self.copied = 0
        self.recent = b""
        """What an error may quote: the end of stderr, with what the client itself wrote there. Of
        stdout it has only what came in place of the remote script, as from ``nologin``."""
        self.expects_reports = stream == STDERR
        """Stdout has none while the program runs, so none of it is held back then. Otherwise a
        binary reply that ended like the start of a report would never arrive."""
        self.is_wanted = True
        self._stream = stream
        self._splitter = Splitter(token)
        self._source = source
        self._target = target
        self._post = post
        self._has_begun = False

    def run(self, client_gone: native.OwnedFile) -> None:
        """``client_gone`` becomes readable once the client has exited. Its pipe may stay open after
        that, in a master connection or a proxy, so we then read only what is there."""
        try:
            block_sigpipe()
            source, poller = self._source.fileno(), native.select.poll()
            poller.register(source, native.select.POLLIN)
            poller.register(client_gone, native.select.POLLIN)
            while source in dict(poller.poll()) and self.is_wanted:
                if not (data := native.os.read(source, _READ_SIZE)):
                    break
                if len(data) == BLOCK:
                    grow(self._source)
                self._take(data)
        except Exception as error:
            self._post(self._stream, error)
        finally:
            self._source.close()
            self._close_target()
            self._post(self._stream, ["disconnected"])

    def _take(self, data: bytes) -> None:
        may_hold = self.expects_reports or not self._has_begun
        for piece in self._splitter.split(data, may_hold=may_hold):
            if isinstance(piece, bytes):
                if self._stream == STDERR or not self._has_begun:
                    self.recent = (self.recent + piece)[-_QUOTED_BYTES:]
                if self._has_begun:
                    self._write(piece)
                continue
            self._has_begun = True
            if self._stream != STDERR:
                self.recent = b""
            if piece == ["closed"]:
                self._close_target()
            self._post(self._stream, piece)

    def _write(self, data: bytes) -> None:
        self.copied += len(data)
        left = memoryview(data)
        while left and self._target is not None and self.is_wanted:
            try:
                left = left[native.os.write(self._target.fileno(), left) :]
            except BlockingIOError:  # The host's own stream may have been made non-blocking.
                poller = native.select.poll()
                poller.register(self._target, native.select.POLLOUT)
                poller.poll(100)
            except OSError as error:
                # This is posted first, so that the failure is known before the stream's end is.
                self._post(self._stream, ["unwritten", str(error.errno)])
                self._close_target()

    def _close_target(self) -> None:
        if self._target is not None:
            self._target.close()
            self._target = None
