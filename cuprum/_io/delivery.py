"""Passes a run's output on to sinks, ``echo``, ``on_line`` and the log of a durable run.

A *writer* is an object, descriptor or file to which the user has sent a stream, and a ``Sink``
(``sinks.py``) wraps one writer. Most output is passed on as it arrives. The exception is stdout
that a failed attempt, or another run of a batch, could spoil. That is *spooled*: it waits in a
temporary file until the run's last attempt has ended, and is then copied out without a break.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, Protocol

from cuprum._command.secrets import StreamMasker
from cuprum._core.state import PipePhase
from cuprum._engine.errors import CannotWrite, naming_failed_writes
from cuprum._engine.plan import FilePlan
from cuprum._engine.shared import SharedRun
from cuprum._host import native
from cuprum._io.labels import LabelledSink
from cuprum._io.sinks import LineCallback, SharedOutput, SharedSink, Sink
from cuprum._io.subscription import Subscription, next_chunk
from cuprum._options.settings import Settings
from cuprum._results.messages import RunView, label_prefix

FULL_SINK_RETRY = 2_000_000
"""Nothing tells us when a full sink has room again, so we retry after this many nanoseconds."""
UNFINISHED_LINE_RETRY = 100_000_000
"""How often we look whether ``echo`` should show a labelled line that has no end yet."""
_LONGEST_STEP = 0.005
"""After so many seconds ``Delivery.step`` returns, so that endless output cannot keep it busy."""

_Put = Callable[[bytes, bool], None]
"""Called with each chunk of a stream, and with whether the stream has ended."""


class OutputLog(Protocol):
    """Where a durable run stores its captured output. Secrets in it are always masked."""

    def begin_attempt(self) -> None: ...

    def put(self, output: int, data: bytes, is_last: bool) -> None: ...


class Delivery:
    """Copies one run's output to all the places that its options name.

    Each kind of destination has its own subscription to each pipe, and counts as an active reader.
    So a slow sink makes the child wait, and loses nothing. This class calls the user's code, so
    ``UserCode`` drives it, from one thread at a time and never from the supervisor.
    """

    def __init__(
        self,
        run: RunView,
        settings: Settings,
        writers: Sequence[tuple[object, ...]],
        spooled: tuple[object, ...],
        shared_output: SharedOutput | None,
        log: OutputLog | None,
    ) -> None:
        """``writers`` holds the writers of each of the plan's outputs.

        ``spooled`` holds the writers that get stdout only at the end. ``shared_output`` is given if
        other runs of a batch may write at the same time.
        """
        self._shared = shared = run.shared
        self._shared_output = shared_output
        self._spooled = spooled
        self._spool = Spool() if spooled else None
        self.is_spool_waiting = bool(spooled)
        """True if there is a spool, until ``end_attempt`` says whether this attempt is the last."""
        self._settings = settings
        self._sources: list[Subscription] = []
        self._copies: list[Callable[[bytes], None]] = []
        """Where the bytes of each of ``_sources`` go, at the same index."""
        self._ended: set[int] = set()
        """The indexes of the sources whose end has been passed on."""
        self._sinks: dict[object, Any] = {}
        """The sinks of ``echo`` are keyed by the name of their stream. A writer's sink is keyed by
        the writer's ``id``, and is made on first use, since the run's files are not open yet."""

        def copy(index: int, is_masked: bool, put: _Put) -> None:
            """Subscribe to the output at ``index``, and have its bytes passed to ``put``."""
            source = Subscription(shared.buffers[index], settings, shared.report_cursor_moved)
            source.cursor.readers.add("delivery")
            source.open()
            masker = StreamMasker(run.secrets, settings.encoding) if is_masked else None
            self._sources.append(source)
            self._copies.append(partial(_pass_on, shared, index, masker, put))

        if log is not None:
            log.begin_attempt()
        # ``echo`` and ``on_line`` are masked by default, and files and sinks only on request.
        masks_watched, masks_data = settings.mask_output is not False, settings.mask_output is True
        for index, (stream, _, captured, is_readable) in enumerate(run.plan.outputs):
            if settings.echo and captured and getattr(sys, stream) is not None:
                if stream not in self._sinks:
                    self._sinks[stream] = self._new_echo(stream, label_prefix(run))
                copy(index, masks_watched, partial(self._sinks[stream].put, index))
            if log is not None and captured:
                copy(index, True, partial(log.put, index))
            # Atomic files are left out, since ``_run/atomic_files.py`` writes those.
            if live := [w for w in writers[index] if not (isinstance(w, FilePlan) and w.atomic)]:
                copy(index, masks_data, partial(self._write, index, live))
            if self._spool is not None and stream == "stdout":
                copy(index, masks_data, self._spool.put)
            if settings.on_line and is_readable:
                self._sinks["on_line", index] = calls = LineCallback(settings, stream, run.label)
                copy(index, masks_watched, calls.put)

    def __bool__(self) -> bool:
        return bool(self._sources or self._sinks)

    def trace(self, line: str) -> None:
        """Print the line of ``trace``. If our stderr is full, the line waits ahead of the
        output."""
        if line and (sink := traced(line, self._settings)) is not None:
            self._sinks["trace"] = sink

    def end_attempt(self, *, is_last: bool) -> None:
        """Say whether this attempt was the last, once all of its output has come.

        If it was, the next steps copy the spool out. Otherwise the spool is thrown away.
        """
        self.is_spool_waiting = False
        if not is_last:
            self._close_spool()

    def close(self) -> None:
        """Give up whatever has not been delivered."""
        self._close_spool()
        for source in self._sources:
            source.close()
        for sink in self._sinks.values():
            sink.close()
        self._sources, self._copies, self._sinks = [], [], {}

    def step(self) -> int | None:
        """Pass on a few chunks, oldest first. This raises ``LineTooLong`` for ``on_line``.

        Return how soon to call again, or None if all that has come so far has been passed on.
        """
        until = native.time.monotonic() + _LONGEST_STEP
        while native.time.monotonic() < until:
            # A sink holds only one chunk, so all must be empty before we take the next.
            for sink in self._sinks.values():
                if not sink.push():
                    if sink.is_full or sink.awaited:
                        return FULL_SINK_RETRY if sink.is_full else 0
                    break
            else:
                if (chunk := next_chunk(self._sources) or self._next_ending()) is None:
                    return self._when_idle()
                self._copies[chunk[0]](chunk[1])
        return 0

    @property
    def has_coroutine(self) -> bool:
        """Whether an async sink or ``on_line`` has been called, and has yet to be awaited."""
        return any(sink.awaited for sink in self._sinks.values())

    async def await_sinks(self) -> None:
        """Await each sink that ``step`` has called, until it has taken what it was given."""
        import anyio

        for sink in [sink for sink in self._sinks.values() if sink.awaited]:
            turn: Any = nullcontext()
            if self._shared_output is not None:  # Most streams refuse two sends at once.
                turn = self._shared_output.locks.setdefault(sink.destination, anyio.Lock())
            async with turn:
                while (awaited := sink.awaited) is not None:
                    sink.awaited = None
                    await awaited
                    sink.push()

    def _when_idle(self) -> int | None:
        """With no chunk to pass on and the sinks empty, show a late line or copy the spool out."""
        for sink in self._sinks.values():
            if isinstance(sink, LabelledSink) and sink.show_overdue_line():
                return UNFINISHED_LINE_RETRY
        if self._spool is None or self.is_spool_waiting:
            return None
        if (shared := self._shared_output) is not None:
            if shared.copying_spool not in (None, self._spool):
                return FULL_SINK_RETRY
            shared.copying_spool = self._spool
        if (data := next(self._spool.pieces, None)) is None:
            self._close_spool()
        else:
            self._write(0, self._spooled, data, not data)
        return 0

    def _close_spool(self) -> None:
        spool, self._spool = self._spool, None
        if self._shared_output is not None and self._shared_output.copying_spool is spool:
            self._shared_output.copying_spool = None
        if spool is not None:
            spool.close()

    def _next_ending(self) -> tuple[int, bytes] | None:
        """Find a source that has newly reached its end, and return its index with empty bytes.

        A destination has to hear of the end, since it may be holding back part of a character, of a
        line or of a secret.
        """
        for number, source in enumerate(self._sources):
            # The supervisor sets ``closed`` after its last append, so we read ``closed`` first. In
            # the other order, ``end`` could be out of date, and we would report the end too early.
            at_end = source.buffer.closed and source.place.byte == source.buffer.end
            if at_end and number not in self._ended:
                self._ended.add(number)
                return number, b""
        return None

    def _write(self, index: int, writers: Sequence[object], data: bytes, is_last: bool) -> None:
        for writer in writers:
            if id(writer) not in self._sinks:
                # Only one run at a time copies its spool out, so that need not go in whole lines.
                shared = None if writers is self._spooled else self._shared_output
                self._sinks[id(writer)] = self._new_sink(index, writer, shared)
            self._sinks[id(writer)].put(index, data, is_last)

    def _new_sink(self, index: int, writer: object, shared: SharedOutput | None) -> Sink:
        plan = self._shared.plan
        name = plan.outputs[index].stream
        if isinstance(writer, FilePlan):
            # Runs may share a file only by appending. Any other file has just this run as its
            # writer.
            shared = shared if writer.append else None
            name, writer = writer.path, self._shared.launch.files[plan.files.index(writer)].file
        if shared is None:
            return Sink(writer, self._settings, name)
        return SharedSink(writer, self._settings, name, shared)

    def _new_echo(self, stream: str, prefix: str) -> Sink:
        writer = getattr(sys, stream)
        if prefix:
            return LabelledSink(writer, self._settings, stream, self._shared_output, prefix)
        if self._shared_output is None:
            return Sink(writer, self._settings, stream, text=True)
        return SharedSink(writer, self._settings, stream, self._shared_output, text=True)


def _pass_on(
    shared: SharedRun, index: int, masker: StreamMasker | None, put: _Put, data: bytes
) -> None:
    is_last, state = not data, shared.state
    if masker is not None and is_last:
        # A stream that we have cut short may end in the middle of a secret.
        cut = state.outputs[index] is PipePhase.CUT or any(s.terminated for s in state.stages)
        data = masker.flush(cut=cut)
    elif masker is not None:
        data = masker.feed(data)
    put(data, is_last)


def traced(line: str, settings: Settings) -> Sink | None:
    """Print a line of ``trace`` to this program's stderr.

    Return None if that is done. If stderr is full, return a sink that still holds the line, and
    which the caller has to ``push`` until it is empty.
    """
    if sys.stderr is None:
        return None
    sink = Sink(sys.stderr, settings, "stderr", text=True)
    sink.put_text(line, "backslashreplace")
    try:
        return None if sink.push() else sink
    except CannotWrite as error:  # There is no run yet, whose failure this could be.
        raise OSError(error.errno, os.strerror(error.errno), error.name) from None


_MOST_IN_MEMORY = _PIECE_SIZE = 1 << 20


class Spool:
    """Keeps a run's stdout until we know whether to pass it on.

    It is first filled to the end of the stream, and only then read. Small output stays in memory,
    and large output goes to a temporary file that has no name.
    """

    def __init__(self) -> None:
        import tempfile  # It is slow to import, and most programs never need it.

        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self._directory = os.environ.get("TMPDIR") or "the temporary directory"
        """What an error message calls the spool, if writing to it fails."""
        self.pieces = chain(iter(partial(self._file.read, _PIECE_SIZE), b""), [b""])
        """What was put, and then an empty piece for the end of the stream."""

    def put(self, data: bytes, is_last: bool) -> None:
        with naming_failed_writes(self._directory):
            self._file.write(data)
            if is_last:
                self._file.seek(0)

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again if the disk is full.
            self._file.close()
