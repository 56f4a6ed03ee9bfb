"""Hands output to sinks, ``echo`` and ``on_line`` as it arrives.

The exception is data that a failed attempt or another run could spoil. That is *spooled*: it waits
in a temporary file until the run's last attempt has ended, and is then copied out in one piece.
"""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from cuprum._command.secrets import StreamMasker
from cuprum._core.state import PipePhase
from cuprum._engine.errors import CannotWrite, naming_failed_writes
from cuprum._engine.plan import FilePlan
from cuprum._engine.shared import SharedRun
from cuprum._io.sinks import LineCallback, LineTooLong, SharedOutput, SharedSink, Sink
from cuprum._io.subscription import Subscription, next_chunk
from cuprum._options.settings import Settings
from cuprum._results.messages import RunView, label_prefix

FULL_SINK_RETRY = 2_000_000
"""Nothing tells us when a sink has room again, so we ask this often."""
_STEPS_AT_A_TIME = 16


class Progress(Enum):
    """How far a step of delivery got."""

    DONE = auto()
    MORE = auto()
    STALLED = auto()
    LINE_TOO_LONG = auto()


class OutputLog(Protocol):
    """Stores a run's captured output, always masked."""

    def begin_attempt(self) -> None: ...

    def put(self, output: int, data: bytes, is_last: bool) -> None: ...


class _Copy(NamedTuple):
    """Where the bytes of one subscription go."""

    output: int
    """The pipe's place among the plan's outputs."""
    masker: StreamMasker | None
    put: Callable[[bytes, bool], None]
    """It is given each piece, and whether that is the last."""


class Delivery:
    """The subscribers that a run's options ask for. It runs the user's code."""

    def __init__(
        self,
        shared: SharedRun,
        run: RunView,
        settings: Settings,
        writers: Sequence[tuple[object, ...]],
        spooled: tuple[object, ...],
        shared_output: SharedOutput | None,
        log: OutputLog | None,
    ) -> None:
        """``writers`` has those of each output. The ``spooled`` ones get stdout at the end."""
        self._shared = shared
        self._shared_output = shared_output
        self._spooled = spooled
        self._spool = Spool() if spooled else None
        self.is_spool_waiting = bool(spooled)
        """Whether we have yet to hear if this attempt is the last. See ``end_attempt``."""
        self._settings = settings
        self._sources: list[Subscription] = []
        self._copies: list[_Copy] = []
        """One for each source."""
        self._ended: set[int] = set()
        self._sinks: dict[object, Sink] = {}
        """Echoes by the name of their stream. The others go by the ``id`` of their writers, and are
        made on first use, when the files are open."""

        def copy(index: int, is_masked: bool, put: Callable[[bytes, bool], None]) -> None:
            source = Subscription(shared.buffers[index], settings, shared.report_cursor_moved)
            source.cursor.readers.add("delivery")
            source.open()
            masker = StreamMasker(run.secrets, settings.encoding) if is_masked else None
            self._sources.append(source)
            self._copies.append(_Copy(index, masker, put))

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
            if live := [w for w in writers[index] if not (isinstance(w, FilePlan) and w.atomic)]:
                copy(index, masks_data, partial(self._write, index, live, shared_output))
            if self._spool is not None and stream == "stdout":
                copy(index, masks_data, self._spool.put)
            if settings.on_line and is_readable:
                copy(index, masks_watched, LineCallback(settings, stream, run.label).put)

    def __bool__(self) -> bool:
        return bool(self._sources or self._sinks)

    def trace(self, line: str) -> None:
        """Print it now. If the host's stderr is full, it waits there ahead of the output."""
        if line and (sink := traced(line, self._settings)) is not None:
            self._sinks["trace"] = sink

    def end_attempt(self, *, is_last: bool) -> None:
        """Once all output has come: have the next steps copy the spool out, or throw it away."""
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

    def step(self) -> Progress:
        for _ in range(_STEPS_AT_A_TIME):
            for sink in self._sinks.values():
                if not sink.push():
                    return Progress.STALLED
            if (chunk := next_chunk(self._sources) or self._next_ending()) is None:
                return self._copy_spool()
            try:
                self._pass_on(self._copies[chunk[0]], chunk[1])
            except LineTooLong:
                return Progress.LINE_TOO_LONG
        return Progress.MORE

    def _copy_spool(self) -> Progress:
        """Take the next piece of it. The sinks have been pushed, and so have room for one."""
        if self._spool is None or self.is_spool_waiting:
            return Progress.DONE
        if (shared := self._shared_output) is not None:
            if shared.copying_spool not in (None, self._spool):
                return Progress.STALLED
            shared.copying_spool = self._spool
        if self._spool.is_used_up:
            self._close_spool()
        else:
            data = self._spool.take()
            self._write(0, self._spooled, None, data, not data)
        return Progress.MORE

    def _close_spool(self) -> None:
        spool, self._spool = self._spool, None
        if self._shared_output is not None and self._shared_output.copying_spool is spool:
            self._shared_output.copying_spool = None
        if spool is not None:
            spool.close()

    def _next_ending(self) -> tuple[int, bytes] | None:
        """A sink has to hear of the end, which may leave half a character, line or secret."""
        for number, source in enumerate(self._sources):
            at_end = source.buffer.closed and source.place.byte == source.buffer.end
            if at_end and number not in self._ended:
                self._ended.add(number)
                return number, b""
        return None

    def _pass_on(self, copy: _Copy, data: bytes) -> None:
        is_last, masker = not data, copy.masker
        if masker is not None:
            data = masker.flush(cut=self._was_cut(copy.output)) if is_last else masker.feed(data)
        copy.put(data, is_last)

    def _was_cut(self, index: int) -> bool:
        state = self._shared.state
        return state.outputs[index] is PipePhase.CUT or any(s.terminated for s in state.stages)

    def _write(
        self,
        index: int,
        writers: Sequence[object],
        shared: SharedOutput | None,
        data: bytes,
        is_last: bool,
    ) -> None:
        for writer in writers:
            if id(writer) not in self._sinks:
                self._sinks[id(writer)] = self._new_sink(index, writer, shared)
            self._sinks[id(writer)].put(index, data, is_last)

    def _new_sink(self, index: int, writer: object, shared: SharedOutput | None) -> Sink:
        plan = self._shared.plan
        name = plan.outputs[index].stream
        if isinstance(writer, FilePlan):
            shared = shared if writer.append else None  # Any other file has one writer.
            name, writer = writer.path, self._shared.launch.files[plan.files.index(writer)].file
        if shared is None:
            return Sink(writer, self._settings, name)
        return SharedSink(writer, self._settings, name, shared)

    def _new_echo(self, stream: str, prefix: str) -> Sink:
        writer = getattr(sys, stream)
        if self._shared_output is None or prefix:  # With a prefix, it writes whole lines anyway.
            return Sink(writer, self._settings, stream, text=True, prefix=prefix)
        return SharedSink(writer, self._settings, stream, self._shared_output, text=True)


def traced(line: str, settings: Settings) -> Sink | None:
    """Print a line to the host's stderr. If that is full, the sink that still has to be pushed."""
    if sys.stderr is None:
        return None
    sink = Sink(sys.stderr, settings, "stderr", text=True)
    sink.put_text(line, "backslashreplace")
    try:
        return None if sink.push() else sink
    except CannotWrite as error:  # There is no run yet, whose failure this could be.
        raise OSError(error.errno, os.strerror(error.errno), error.name) from None


# Keeps a run's output until it is known where, and whether, it is to go.

_MOST_IN_MEMORY = _PIECE_SIZE = 1 << 20


class Spool:
    """It is filled to the end, and then emptied. Large output goes to a file that has no name."""

    def __init__(self) -> None:
        import tempfile  # It is slow to import, and most programs never need it.

        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self._directory = os.environ.get("TMPDIR") or "the temporary directory"
        self.is_used_up = False

    def put(self, data: bytes, is_last: bool) -> None:
        with naming_failed_writes(self._directory):
            self._file.write(data)
            if is_last:
                self._file.seek(0)

    def take(self) -> bytes:
        """The next piece, which is empty at the end."""
        data = self._file.read(_PIECE_SIZE)
        self.is_used_up = not data
        return data

    def close(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again if the disk is full.
            self._file.close()
