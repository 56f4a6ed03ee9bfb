"""A live process's streams as blocking files, for tarfile, csv and other code that needs a file.

Such code takes the end of a file to mean that it has read everything, and a child takes the end of
its input to mean the same. So ``OutputFile`` reports an end only if the run has ended well, and
``InputFile`` ends the child's input only if it was closed in the ordinary way. Otherwise it
*abandons* the input: the run is stopped, and the child never sees an end of input.
"""

import io
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.state import RunPhase
from cuprum._io.lines import Lines
from cuprum._io.subscription import take_bytes, unread
from cuprum._live import failed_waits
from cuprum._live.exchange import Exchange
from cuprum._live.reading import ReaderClaim, Streams, this_thread
from cuprum._results import errors
from cuprum._results.messages import message
from cuprum._run.run import Run
from cuprum._run.waiting import drive

if TYPE_CHECKING:
    from typing_extensions import Buffer

_PEEK_SIZE = 1024
_LARGE_WRITE = 64 << 10
"""A write of this size goes to the supervisor at once. Smaller ones wait a moment for more."""


class OutputFile(io.BufferedIOBase):
    """The file that ``Process.reader`` returns.

    It has no buffer of its own, so any other kind of read continues exactly where this file
    stopped.
    """

    mode = "rb"
    _claim: ReaderClaim | None = None
    """This default stays if ``__init__`` raises. The finalizer still calls ``close`` then."""

    def __init__(self, run: Run, streams: Streams, pipes: list[Lines]) -> None:
        self._run = run
        self._streams = streams
        self._pipes = pipes
        self._sources = [pipe.source for pipe in pipes]
        self._claim = streams.claim(pipes, is_file=True)
        self._claim.hold()

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        """Wait for ``size`` bytes. Callers take a short result for the end of the file, so we
        return fewer only at the true end, and raise if the stream was cut short."""
        if size is not None and size >= 0:
            return self._read(size, lambda: take_bytes(self._sources, size))
        # Wait for the end of the stream, or for one byte more than a read may hold.
        return self._read(self._sources[0].longest_read + 1, self._take_all)

    def read1(self, size: int = -1, /) -> bytes:
        most = READ_AHEAD if size < 0 else size
        return self._read(min(most, 1), lambda: take_bytes(self._sources, most))

    def peek(self, size: int = 0, /) -> bytes:
        """Return some unread bytes without consuming them.

        Without this method, the inherited ``readline`` would read one byte at a time.
        """

        def look() -> bytes:
            chunks = [each.buffer.read(each.place.byte, _PEEK_SIZE) for each in self._sources]
            return min(((c.order, c.data) for c in chunks if c), default=(0, b""))[1]

        return self._read(1, look)

    def readline(self, size: int | None = -1, /) -> bytes:
        """As in ``lines()``, a line may be as long as ``max_output`` and no longer."""
        limit = self._sources[0].longest_read
        if size is not None and 0 <= size <= limit:
            return super().readline(size)
        line = super().readline(min(limit + 1, sys.maxsize))
        if len(line) > limit and not line.endswith(b"\n"):
            self.close()
            drive(self._run, failed_waits.end_for_a_long_line(self._run))
        return line

    def close(self) -> None:
        if self._claim is not None and not self._claim.is_closed:
            self._claim.close()
        super().close()

    def _read(self, wanted: int, take: Callable[[], bytes]) -> bytes:
        """Wait until ``wanted`` bytes have come or the stream has ended well, and call ``take``."""
        streams, pipes = self._streams, self._pipes
        if self._claim is None or self._claim.is_closed:
            raise ValueError("read from a closed file")
        with streams.only_read(pipes):
            self._claim.note_read(this_thread())
            if unread(self._sources) < wanted:
                with streams.not_reading(this_thread(), False, pipes):
                    if not drive(self._run, self._run.until(partial(self._has_come, wanted))):
                        streams.check_the_end(pipes, as_file=True)
            data = take()
            # The supervisor drops nothing while we read, but it may have decided on a drop just
            # before we began. So we check last, or an empty read could pass for the end of the
            # file.
            streams.raise_if_output_dropped(pipes)
            return data

    def _has_come(self, wanted: int) -> bool:
        if unread(self._sources) >= wanted:
            return True
        for source in self._sources:
            # We need more than has come, so the child must not be paused for what is waiting.
            source.note_seen(source.buffer.end)
        return False

    def _take_all(self) -> bytes:
        if unread(self._sources) > (limit := self._sources[0].longest_read):
            what = f"cannot be read all at once: a read holds at most max_output={limit}"
            raise errors.OutputLimitExceeded(message(self._run.view, what), result=self._run.result)
        return take_bytes(self._sources, unread(self._sources))


class InputFile(io.BufferedIOBase):
    """The file that ``Process.writer`` returns. Only one thread may use it at a time.

    Its buffer is the run's inbox. So what is written keeps its order with ``send`` and
    ``close_stdin``, and goes out within a moment even if nobody flushes.

    The file is often wrapped, for example in a ``GzipFile``. If the wrapper's ``with`` block fails,
    the wrapper does not pass the exception on to us. It either closes us or writes its trailer,
    which makes half an input look whole. All that we can see is that an exception was being handled
    at that moment. So we abandon the input if we are closed during an exception, or if the last
    write came during an exception and the caller has not called ``flush`` since.
    """

    mode = "wb"
    _is_open = False
    """This default stays if ``__init__`` raises, so that the finalizer does nothing."""

    def __init__(self, run: Run, streams: Streams, exchange: Exchange) -> None:
        exchange.begin_writing_file()
        self._run = run
        self._streams = streams
        self._exchange, self._input = exchange, run.input
        self._earlier_exception = sys.exception()
        """The exception, if any, that was already being handled when this file was made. It does
        not mean that the writing has failed."""
        self._is_dropped = False
        self._is_open = True

    def writable(self) -> bool:
        return True

    def write(self, data: "Buffer", /) -> int:
        view = memoryview(data)
        if not self._is_open:
            raise ValueError("write to a closed file")
        if self._input.is_abandoned:
            if not (self._is_unwinding or self._is_dropped):
                raise errors.InputClosed(message(self._run.view, "was stopped when a write failed"))
            # A wrapper is writing its trailer as it cleans up. We discard that quietly, since an
            # error from us would hide the original cause.
            return view.nbytes
        self._exchange.may_be_half_written = self._is_unwinding
        try:
            if type(data) is bytes and len(data) <= READ_AHEAD:
                self._queue(data)
            elif view.nbytes:  # We copy it, since the caller may change it once we have returned.
                flat = view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
                for start in range(0, len(flat), READ_AHEAD):
                    self._queue(bytes(flat[start : start + READ_AHEAD]))
        except BaseException:
            # Part of the data may be missing from the input, whatever the caller does next.
            self._input.abandon()
            raise
        return view.nbytes

    def flush(self) -> None:
        """Wait until the pipe has taken all that was written.

        While an exception is being handled we return at once, so as not to delay that exception.
        """
        if self.closed:
            raise ValueError("flush of a closed file")
        if self._is_unwinding:
            return
        # A flush with no exception shows that the caller has recovered, and means the input to
        # stand.
        self._exchange.may_be_half_written = False
        if self._is_open and self._input.unwritten > 0 and not self._input.is_abandoned:
            try:
                self._wait(lambda: self._input.unwritten <= 0)
            except BaseException:
                self._input.abandon()
                raise

    def close(self) -> None:
        if not self._is_open:
            return
        try:
            if self._is_unwinding:
                self._input.abandon()
            elif not self._input.is_abandoned:
                if not self._exchange.may_be_half_written:
                    self.flush()
                self._exchange.close()
        finally:
            self._is_open = False
            super().close()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # ``close`` alone would overlook an error that is ``_earlier_exception``, raised again.
        if error is not None and self._is_open:
            self._input.abandon()
        self.close()

    def __del__(self) -> None:
        """A file that is dropped unclosed abandons the input, where an ordinary file would
        close."""
        self._dealloc_warn(self)
        self._is_open = False

    def _dealloc_warn(self, wrapper: object) -> None:
        """Abandon the input, because this file or a wrapper of it was dropped unclosed.

        The wrappers in ``io`` call a method of this name from their finalizers, just before they
        close us. It is the only way to tell that ``close`` from one that the user asked for.
        """
        if self._is_open:
            self._is_dropped = True
            self._input.abandon()

    @property
    def _is_unwinding(self) -> bool:
        """Whether an exception is being handled that arose after this file was made.

        A wrapper's ``__exit__`` just calls ``close``, so we have to look for the exception.
        """
        return sys.exception() not in (None, self._earlier_exception)

    @property
    def _is_refused(self) -> bool:
        """Whether the run takes no more input."""
        is_running = self._run.state.phase is RunPhase.RUNNING
        return self._input.is_ended or self._input.is_closed or not is_running

    def _queue(self, data: bytes) -> None:
        """Queue the data for the supervisor. If the child is far behind, first wait for it."""
        if self._input.unwritten > READ_AHEAD or self._is_refused:
            self._wait(lambda: self._input.unwritten <= READ_AHEAD and not self._is_refused)
        self._input.queue(data, may_gather=len(data) < _LARGE_WRITE)

    def _wait(self, condition: Callable[[], bool]) -> None:
        """Block until the condition holds, or raise if the run stops taking input before that."""
        run = self._run
        run.input.queue(b"")  # This has what was left to gather written at once.
        with self._streams.not_reading(this_thread(), True):
            drive(run, run.until(lambda: condition() or self._is_refused))
            if not condition():
                drive(run, self._exchange.raise_closed(None))
