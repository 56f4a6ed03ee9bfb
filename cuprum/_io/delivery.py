"""Hands output to sinks, ``echo`` and ``on_line`` as it arrives."""

import sys
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol

from cuprum._command.masking import StreamMasker
from cuprum._core.state import PipePhase
from cuprum._engine.plan import FilePlan
from cuprum._io.sinks import LineCallback, LineTooLong, SharedSink, Sink
from cuprum._io.subscription import Subscription, next_chunk
from cuprum._options.destinations import identity_of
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
        run: RunView,
        settings: Settings,
        writers: Sequence[tuple[object, ...]],
        open_lines: dict[object, object] | None,
        log: OutputLog | None,
    ) -> None:
        """``writers`` has those of each output. ``open_lines`` is that of the run's batch."""
        self._shared = shared = run.shared
        self._open_lines = open_lines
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
        # What is for watching is masked by default, and what holds data only on request.
        masks_watched, masks_data = settings.mask_output is not False, settings.mask_output is True
        for index, (stream, _, captured) in enumerate(run.plan.outputs):
            if settings.echo and captured and getattr(sys, stream) is not None:
                if stream not in self._sinks:
                    prefix = label_prefix(run)
                    self._sinks[stream] = Sink(getattr(sys, stream), settings, True, prefix)
                copy(index, masks_watched, partial(self._sinks[stream].put, index))
            if log is not None and captured:
                copy(index, True, partial(log.put, index))
            if writers[index]:
                copy(index, masks_data, partial(self._write, index, writers[index]))
            if settings.on_line:
                copy(index, masks_watched, LineCallback(settings, stream, run.label).put)

    def __bool__(self) -> bool:
        return bool(self._sources or self._sinks)

    def trace(self, line: str) -> None:
        """Print it now. If the host's stderr is full, it waits there ahead of the output."""
        if line and (sink := traced(line, self._settings)) is not None:
            self._sinks["trace"] = sink

    def close(self) -> None:
        """Give up whatever has not been delivered."""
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
                return Progress.DONE
            try:
                self._pass_on(self._copies[chunk[0]], chunk[1])
            except LineTooLong:
                return Progress.LINE_TOO_LONG
        return Progress.MORE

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

    def _write(self, index: int, writers: tuple[object, ...], data: bytes, is_last: bool) -> None:
        for writer in writers:
            if id(writer) not in self._sinks:
                self._sinks[id(writer)] = self._new_sink(writer)
            self._sinks[id(writer)].put(index, data, is_last)

    def _new_sink(self, writer: object) -> Sink:
        open_lines, destination = self._open_lines, writer
        if isinstance(writer, FilePlan):
            open_lines = open_lines if writer.append else None  # Any other file has one writer.
            writer = self._shared.launch.files[self._shared.plan.files.index(writer)].file
        if open_lines is None:
            return Sink(writer, self._settings)
        return SharedSink(writer, self._settings, identity_of(destination), open_lines)


def traced(line: str, settings: Settings) -> Sink | None:
    """Print a line to the host's stderr. If that is full, the sink that still has to be pushed."""
    if sys.stderr is None:
        return None
    sink = Sink(sys.stderr, settings, text=True)
    sink.put_text(line, "backslashreplace")
    return None if sink.push() else sink
