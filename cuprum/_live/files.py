"""A live process's streams as blocking files, for tarfile, csv and whatever else wants one.

To such code the end of a file means that it has had everything, and closing one means that it has
written everything. So a reader gives no end unless the run has ended well, and a writer passes none
on unless it was closed in the ordinary way.
"""

import io
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from cuprum._core.backpressure import READ_AHEAD
from cuprum._core.state import RunPhase
from cuprum._io.lines import Lines
from cuprum._io.subscription import take_bytes
from cuprum._live import failed_waits
from cuprum._live.exchange import Exchange
from cuprum._live.reading import ReaderClaim, ReaderKind, Streams, this_thread
from cuprum._results import errors
from cuprum._results.messages import message
from cuprum._run.run import Run
from cuprum._run.waiting import Steps, drive

if TYPE_CHECKING:
    from typing_extensions import Buffer

_PEEK_SIZE = 1024
_LARGE_WRITE = 64 << 10


class OutputFile(io.BufferedIOBase):
    """What ``Process.reader`` returns. It buffers nothing, so other reads go on where it stops."""

    mode = "rb"
    _claim: ReaderClaim | None = None
    """It stays None if the claim is refused, and the finalizer then has nothing to close."""

    def __init__(self, run: Run, streams: Streams, pipes: list[Lines]) -> None:
        self._run = run
        self._streams = streams
        self._pipes = pipes
        self._sources = [pipe.source for pipe in pipes]
        streams.refuse_gaps(pipes)
        self._claim = streams.claim(pipes, ReaderKind.FILE)
        self._claim.hold()

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        """A short result means the end, so this waits for all of it, or raises."""
        if size is not None and size >= 0:
            return self._read(size, lambda: take_bytes(self._sources, size))
        return self._read(self._sources[0].longest_read + 1, self._take_all)

    def read1(self, size: int = -1, /) -> bytes:
        most = READ_AHEAD if size < 0 else size
        return self._read(min(most, 1), lambda: take_bytes(self._sources, most))

    def peek(self, size: int = 0, /) -> bytes:
        """The standard ``readline`` would take one byte at a time without this."""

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
        """Call ``take`` once so many bytes have come, or the stream has ended well."""
        streams, pipes = self._streams, self._pipes
        if self._claim is None or self._claim.is_closed:
            raise ValueError("read from a closed file")
        try:
            streams.begin_read(pipes, take)
            self._claim.note_read(this_thread())
            for pipe in pipes:
                pipe.consume_taken()
            if self._available < wanted:
                steps = self._until_available(wanted)
                drive(self._run, streams.while_not_reading(this_thread(), False, steps, pipes))
            streams.refuse_gaps(pipes)
            return take()
        finally:
            streams.end_read(pipes, take)

    @property
    def _available(self) -> int:
        return sum([source.buffer.end - source.place.byte for source in self._sources])

    def _until_available(self, wanted: int) -> Steps[None]:
        def has_come() -> bool:
            if self._available >= wanted:
                return True
            for source in self._sources:
                source.note_seen(source.buffer.end)
            return False

        if not (yield from self._run.until(has_come)):
            self._streams.check_the_end(self._pipes, as_file=True)

    def _take_all(self) -> bytes:
        if self._available > (limit := self._sources[0].longest_read):
            what = f"cannot be read all at once: a read holds at most max_output={limit}"
            raise errors.OutputLimitExceeded(message(self._run.view, what), result=self._run.result)
        return take_bytes(self._sources, self._available)


class InputFile(io.BufferedIOBase):
    """What ``Process.writer`` returns, for one thread at a time.

    Its buffer is the run's inbox. So what is written keeps its order with ``send`` and
    ``close_stdin``, and goes out within a moment even if nobody flushes.

    The ``with`` block of a wrapper, such as a ``GzipFile``, does not pass its exception on to us.
    The wrapper either closes us or writes its trailer, which makes half an input look whole. All
    that we can see is that an exception was being handled at that moment. So the input is abandoned
    if we are closed during an exception, or if the last write came during one and the caller has
    not called ``flush`` since.
    """

    mode = "wb"
    _is_open = False
    """It stays False if the process refuses to give a writer."""

    def __init__(self, run: Run, streams: Streams, exchange: Exchange) -> None:
        exchange.begin_writing_file()
        self._run = run
        self._streams = streams
        self._exchange = exchange
        self._earlier_exception = sys.exception()
        self._is_abandoned = self._is_dropped = False
        self._is_open = True

    def writable(self) -> bool:
        return True

    def write(self, data: "Buffer", /) -> int:
        view = memoryview(data)
        if not self._is_open:
            raise ValueError("write to a closed file")
        if self._is_abandoned:
            if not (self._is_unwinding or self._is_dropped):
                raise errors.InputClosed(message(self._run.view, "was stopped when a write failed"))
            return view.nbytes  # A wrapper is writing its trailer. An error would hide the cause.
        self._exchange.may_be_half_written = self._is_unwinding
        try:
            if type(data) is bytes and len(data) <= READ_AHEAD:
                self._queue(data)
            elif view.nbytes:  # We copy it, since the caller may change it once we have returned.
                flat = view.cast("B") if view.c_contiguous else memoryview(view.tobytes())
                for start in range(0, len(flat), READ_AHEAD):
                    self._queue(bytes(flat[start : start + READ_AHEAD]))
        except BaseException:
            self._abandon()  # There is a hole in the input now, whatever the caller does next.
            raise
        return view.nbytes

    def flush(self) -> None:
        """Wait until the pipe has taken it all. An exception on its way out is not kept waiting."""
        if self.closed:
            raise ValueError("flush of a closed file")
        if self._is_unwinding:
            return
        self._exchange.may_be_half_written = False  # The caller has gone on, and vouches for it.
        if self._is_open and self._unwritten > 0 and not self._is_abandoned:
            try:
                self._wait(lambda: self._unwritten <= 0)
            except BaseException:
                self._abandon()
                raise

    def close(self) -> None:
        if not self._is_open:
            return
        try:
            if self._is_unwinding:
                self._abandon()
            elif not self._is_abandoned:
                if not self._exchange.may_be_half_written:
                    self.flush()
                self._exchange.close()
        finally:
            self._is_open = False
            super().close()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None and self._is_open:  # It may be the earlier exception, raised again.
            self._abandon()
        self.close()

    def __del__(self) -> None:
        self._dealloc_warn(self)
        self._is_open = False

    def _dealloc_warn(self, wrapper: object) -> None:
        """The standard wrappers call this when they are dropped unclosed, and then close us."""
        if self._is_open:
            self._is_dropped = True
            self._abandon()

    @property
    def _is_unwinding(self) -> bool:
        """A wrapper's ``__exit__`` calls ``close`` and nothing else, so we have to look."""
        return sys.exception() not in (None, self._earlier_exception)

    @property
    def _unwritten(self) -> int:
        return self._run.input.unwritten

    @property
    def _is_refused(self) -> bool:
        run = self._run
        is_running = run.state.phase is RunPhase.RUNNING
        return run.input.is_ended or run.input.is_closed or not is_running

    def _queue(self, data: bytes) -> None:
        if self._unwritten > READ_AHEAD or self._is_refused:
            self._wait(lambda: self._unwritten <= READ_AHEAD and not self._is_refused)
        self._run.input.queue(data, may_gather=len(data) < _LARGE_WRITE)

    def _wait(self, condition: Callable[[], bool]) -> None:
        run = self._run

        def steps() -> Steps[None]:
            yield from run.until(lambda: condition() or self._is_refused)
            if not condition():
                yield from self._exchange.raise_closed(None)

        run.input.write_gathered()
        drive(run, self._streams.while_not_reading(this_thread(), True, steps()))

    def _abandon(self) -> None:
        if not self._is_abandoned and not self._run.input.is_ended:
            self._is_abandoned = True
            self._run.input.abandon()
