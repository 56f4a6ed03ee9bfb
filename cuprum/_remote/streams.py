"""Copies a remote stage's stdin, stdout and stderr between its own descriptors and the client's.

The stage's own descriptors are those that a local child would have inherited. Input from there is
packed into *frames* for the remote side (``InputFrames``). Output from the client has the remote
side's *reports* taken out, and the rest is passed on (``OutputCopier`` and ``Output``).

Those descriptors may be anything that the caller gave us, and may be shared with other processes.
So we cannot make them non-blocking, and the supervisor, which must never block, cannot use them.
Each remote stage has threads of its own for this instead.
"""

import fcntl
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from weakref import WeakSet

from cuprum._host import native
from cuprum._host.files import is_writable
from cuprum._remote.protocol import Splitter

BLOCK = 64 << 10
"""The usual capacity of a pipe, and the largest block in which the remote side reads a frame."""
_READ_SIZE = 256 << 10
_LARGEST_FRAME = 4 << 20
_SLOW_FRAME = 500_000_000
"""If the remote side takes more nanoseconds than this over a frame, we send smaller frames."""
_QUOTED_BYTES = 8000
_HOLDING_MILLISECONDS = 5
"""How long we wait for the rest of what may be a report, before we ask whether it is one."""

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

    def __init__(self, source: native.OwnedFile | None) -> None:
        self.source = source
        """The stage's stdin. It is None once that has ended, or if the stage has no input.
        Dropping it closes it."""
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
        return len(self._waiting) < self._most

    @property
    def is_delivered(self) -> bool:
        return self._is_end_sent and self._sent is None

    def read(self) -> None:
        assert self.source is not None
        with suppress(BlockingIOError):
            if data := native.os.read(self.source.fileno(), _READ_SIZE):
                self._waiting += data
            else:
                self.source = None

    def next_frame(self, now: int) -> list[bytes | bytearray]:
        """Return the next frame, as pieces to send in order. It is empty if no frame is due."""
        if self.source is None and not self._waiting and not self._is_end_sent:
            self._is_end_sent = True
            return [b"end\n"]
        if self._sent is not None or not self._waiting:
            return []
        # The remote side reads a frame with ``dd``, as a number of blocks of one size. Any
        # remainder has to wait for the next frame.
        block = min(len(self._waiting), BLOCK)
        count = len(self._waiting) // block
        data, self._waiting = self._waiting, self._waiting[block * count :]
        del data[block * count :]
        self._sent = now, len(data)
        return [b"input %d %d\n" % (block, count), data, *self.next_frame(now)]

    def on_taken(self, now: int) -> None:
        """Note that the program has been given the last frame, and adjust the size of the next."""
        if self._sent is not None:
            (sent_at, size), self._sent = self._sent, None
            self.taken += size
            most = size // 2 if now - sent_at > _SLOW_FRAME else max(self._most, size * 2)
            self._most = min(max(most, BLOCK), _LARGEST_FRAME)


class Output:
    """The stdout or stderr of one stage, which a copier writes to."""

    def __init__(self, file: native.OwnedFile | None = None) -> None:
        self.file = file
        """Any thread may set this to None, to have the copier give up. Nobody calls its ``close``,
        which could race with a write. It closes once the copier has let go of it too."""
        self.copied = 0
        self.recent = b""
        """The last bytes of the stream, for an error to quote."""

    def write(self, data: bytes) -> None:
        self.copied += len(data)
        self.recent = (self.recent + data[-_QUOTED_BYTES:])[-_QUOTED_BYTES:]
        left = memoryview(data)
        while left and (file := self.file) is not None:
            try:
                left = left[native.os.write(file.fileno(), left) :]
            # The file may be a stream of the user's program that somebody has made non-blocking.
            except BlockingIOError:
                is_writable(file.fileno(), 0.1)


class OutputCopier:
    """Copies the client's stdout or stderr to an ``Output``, and takes the reports out of it.

    Each copier has a thread to itself for as long as the connection lasts, since a write blocks for
    as long as the reader is behind. That is also what holds the remote program back.

    Output that ends like the start of a report has to be held back. Yet it may be the end of a
    binary reply, after which the program waits for us. So we report ``holding``, the stage finds
    out whether the remote side can have sent a report yet, and if not it sets ``released``.
    """

    def __init__(
        self, token: str, source: native.OwnedFile, post: Callable[[list[str] | Exception], None]
    ) -> None:
        """``post`` is called on the copier's thread, with each report or error.

        Besides ``holding``, the copier adds two reports of its own: ``unwritten`` if a write fails,
        and ``disconnected`` when it has finished.
        """
        self.output = Output()
        """A stage puts its own here as it starts its program. What comes before that is from the
        client or a login script, and goes nowhere."""
        self._splitter = Splitter(token)
        self._source = source
        self._post = post
        self.released = 0
        """If we have read just this many bytes, then what we are holding back is only output."""

    def run(self, client_gone: native.OwnedFile) -> None:
        """Copy until the stream ends. This is the body of the copier's thread.

        ``client_gone`` becomes readable once the client has exited. A master connection or a proxy
        may keep the stream's pipe open after that, so from then on we read only what is there.
        """
        try:
            block_sigpipe()
            with self._source:
                self._copy(client_gone)
        except Exception as error:
            self._post(error)
        finally:
            self._post(["disconnected"])

    def _copy(self, client_gone: native.OwnedFile) -> None:
        source, poller, splitter = self._source.fileno(), native.select.poll(), self._splitter
        poller.register(source, native.select.POLLIN)
        poller.register(client_gone, native.select.POLLIN)
        position = asked_at = 0
        while True:
            if ready := dict(poller.poll(_HOLDING_MILLISECONDS if splitter.held else None)):
                if source not in ready or not (data := native.os.read(source, _READ_SIZE)):
                    return
                if len(data) == BLOCK:
                    grow(self._source)
                position += len(data)
                self._take(splitter.split(data))
            elif position == self.released:
                self._take([splitter.held])
                splitter.held = b""
            elif position != asked_at:
                self._post(["holding", str(asked_at := position)])

    def _take(self, pieces: Iterable[bytes | list[str]]) -> None:
        for piece in pieces:
            output = self.output
            if not isinstance(piece, bytes):
                if piece == ["closed"]:
                    output.file = None
                self._post(piece)
                continue
            try:
                output.write(piece)
            except OSError as error:
                # This is posted first, so that the failure is known before the stream's end is.
                self._post(["unwritten", str(error.errno)])
                output.file = None
