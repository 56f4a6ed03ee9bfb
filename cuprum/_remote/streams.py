"""Copies a remote stage's stdin, stdout and stderr between its own descriptors and the client's.

The stage's own descriptors are those that a local child would have inherited. Input from there is
packed into *frames* for the remote side (``InputFrames``). Output from the client has the remote
side's *reports* taken out, and the rest is passed on (``OutputCopier``).

Those descriptors may be anything that the caller gave us, and may be shared with other processes.
So we cannot make them non-blocking, and the supervisor, which must never block, cannot use them.
Each remote stage has threads of its own for this instead.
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
"""The usual capacity of a pipe, and the largest block in which the remote side reads a frame."""
_READ_SIZE = 256 << 10
_LARGEST_FRAME = 4 << 20
_SLOW_FRAME = 500_000_000
"""If the remote side takes more nanoseconds than this over a frame, we send smaller frames."""
_QUOTED_BYTES = 8000

_open_files: WeakSet[native.OwnedFile] = WeakSet()


def own(descriptor: int, mode: str) -> native.OwnedFile:
    """Take charge of a descriptor, and have it closed in any child that this program forks."""
    file = native.owned(descriptor, mode)
    _open_files.add(file)
    return file


def own_copy(descriptor: int | None, mode: str) -> native.OwnedFile | None:
    return None if descriptor is None else own(os.dup(descriptor), mode)


def own_pipe() -> tuple[native.OwnedFile, native.OwnedFile]:
    read_end, write_end = native.os.pipe()
    return own(read_end, "r"), own(write_end, "w")


def _close_in_forked_child() -> None:
    """Close a forked child's copies of the descriptors of all remote stages.

    If the child kept a client's stdin open, the remote side would not notice when we died.
    """
    for file in list(_open_files):
        with suppress(OSError):
            file.close()


os.register_at_fork(after_in_child=_close_in_forked_child)


def grow(pipe: native.OwnedFile) -> None:
    """Enlarge a pipe, where the system allows that.

    Linux limits the total size of a user's pipes, so we do this only to a pipe that has filled up.
    """
    with suppress(AttributeError, OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _READ_SIZE)


def block_sigpipe() -> None:
    """Have a write to a broken pipe raise an error on this thread, rather than kill the process.

    Python ignores SIGPIPE, but the user's program may have restored the signal's default action.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])


class InputFrames:
    """Collects the stage's input into frames. It is used on the ``RemoteStage``'s own thread.

    Orders such as "stop" travel on the same connection as input, and must not wait behind input
    that the program is not reading. So we send one frame of input at a time, for which the remote
    side has room, and send the next only after its report ``taken``. Meanwhile the next frame
    grows.

    Large frames are quicker, but on a slow network a stop would wait behind a large frame in
    transit. So frames grow while they are taken promptly, and shrink when they are not.
    """

    def __init__(self) -> None:
        self.source: native.OwnedFile | None = None
        """The stage's stdin. It is None once that has ended, or if the stage has no input."""
        self.taken = 0
        """How many bytes the remote side has passed on to the program."""
        self._waiting = bytearray()
        self._most = 4 * BLOCK
        """We stop reading ``source`` while this many bytes are waiting, which limits a frame's
        size."""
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
        """Put ``data`` ahead of all the input. This is how the command's own line is sent."""
        self._waiting[:0] = data

    def next_frame(self, now: int) -> list[bytes | bytearray]:
        """Return the next frame, as pieces to send in order. The list is empty if no frame is
        due."""
        if self._sent is not None or self._is_end_sent:
            return []
        if not self._waiting:
            self._is_end_sent = self.source is None
            return [b"end\n"] * self._is_end_sent
        # The remote side reads a frame with ``dd``, as a number of blocks of one size. Any
        # remainder has to wait for the next frame.
        block = min(len(self._waiting), BLOCK)
        count = len(self._waiting) // block
        data, self._waiting = self._waiting, self._waiting[block * count :]
        del data[block * count :]
        self._sent = now, len(data)
        return [b"input %d %d\n" % (block, count), data]

    def on_taken(self, now: int) -> None:
        """Note that the program has been given the last frame, and adjust the size of the next."""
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
    """Copies the client's stdout or stderr to the stage's own, and takes the reports out of it.

    Each copier has a thread to itself, since a write blocks for as long as the reader is behind.
    That is also what holds the remote program back.

    What comes before the first report is from the client or a login script, and is not passed on.
    """

    def __init__(
        self,
        stream: int,
        token: str,
        source: native.OwnedFile,
        target: native.OwnedFile | None,
        post: Callable[[int, list[str] | Exception], None],
    ) -> None:
        """``post`` is called on the copier's thread, with ``stream`` and each report or error.

        The copier adds two reports of its own: ``unwritten`` if a write to ``target`` fails, and
        ``disconnected`` when it has finished.
        """
        self.copied = 0
        self.recent = b""
        """The last bytes of the stream, for an error to quote. For stderr this includes what the
        client itself wrote. For stdout it is only what came if our script never began, such as the
        message of ``nologin``."""
        self.expects_reports = stream == STDERR
        """Whether to hold back output that ends like the start of a report, until more comes.

        Stdout has no reports while the program runs, and must not be held back then, or the end of
        a binary reply might never be delivered. The stage's thread sets this before it sends the
        ``flush`` frame, so it is set by the time that we read the reports which answer that frame.
        """
        self.is_wanted = True
        """The stage's thread clears this when the stage has ended, to have the copier give up."""
        self._stream = stream
        self._splitter = Splitter(token)
        self._source = source
        self._target = target
        self._post = post
        self._has_begun = False

    def run(self, client_gone: native.OwnedFile) -> None:
        """Copy until the stream ends. This is the body of the copier's thread.

        ``client_gone`` becomes readable once the client has exited. A master connection or a proxy
        may keep the stream's pipe open after that, so from then on we read only what is there.
        """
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
            # The target may be a stream of the user's program that somebody has made non-blocking.
            except BlockingIOError:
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
