"""Hands output to sinks and ``on_line`` as it arrives."""

import sys
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from cuprum._command.masking import StreamMasker, mask_last_line
from cuprum._core.state import PipePhase
from cuprum._engine.handover import Handover
from cuprum._engine.plan import FilePlan
from cuprum._io.framing import Lines, any_overflowed, next_chunk, next_lines
from cuprum._io.sinks import Sink
from cuprum._io.subscription import Subscription
from cuprum._options.settings import Settings
from cuprum._options.streams import Line
from cuprum._results.messages import label_prefix, masked

_STEPS_AT_A_TIME = 16


class Progress(Enum):
    """How far a step of delivery got."""

    DONE = auto()
    MORE = auto()
    STALLED = auto()
    LINE_TOO_LONG = auto()


class Delivery:
    """The subscribers that a run's options ask for. It runs the user's code, in the run's home."""

    def __init__(self, handover: Handover, settings: Settings) -> None:
        self._run = run = handover.run
        self._settings = settings
        self._sources: list[Subscription] = []
        self._outputs: list[int] = []
        """For each source, its place among the plan's outputs."""
        self._ended: set[int] = set()
        self._lines: list[Lines] = []
        self._echoes: dict[str, Sink] = {}
        self._sinks: dict[int, Sink] = {}
        """By the ``id`` of their writers. They are made on first use, when the files are open."""
        self._maskers: dict[int, StreamMasker] = {}

        def subscribe(index: int) -> Subscription:
            source = Subscription(run.buffers[index], settings, handover.notify)
            source.cursor.readers.add("delivery")
            source.open()
            return source

        for index, (stream, _, captured, writers) in enumerate(run.plan.outputs):
            echoed = settings.echo and captured and getattr(sys, stream) is not None
            if echoed:
                prefix = label_prefix(run.plan)
                self._echoes[stream] = Sink(getattr(sys, stream), settings, True, prefix)
            if echoed or writers:
                self._sources.append(subscribe(index))
                self._outputs.append(index)
                if settings.mask_output:
                    self._maskers[index] = StreamMasker(run.plan.secrets, settings.encoding)
            if settings.on_line:
                self._lines.append(Lines(subscribe(index)))

    def __bool__(self) -> bool:
        return bool(self._sources or self._lines)

    def close(self) -> None:
        """Give up whatever has not been delivered."""
        for source in (*self._sources, *(lines.source for lines in self._lines)):
            source.close()
        self._sources, self._lines = [], []

    def step(self) -> Progress:
        for _ in range(_STEPS_AT_A_TIME):
            if not all(sink.push() for sink in (*self._echoes.values(), *self._sinks.values())):
                return Progress.STALLED
            chunk = next_chunk(self._sources) or self._next_ending()
            if chunk is not None:
                self._pass_on(self._outputs[chunk[0]], chunk[1])
            if (lines := next_lines(self._lines, False)) and self._settings.on_line:
                self._call_for_each(lines, self._settings.on_line)
            elif any_overflowed(self._lines):
                return Progress.LINE_TOO_LONG
            elif chunk is None:
                return Progress.DONE
        return Progress.MORE

    def _next_ending(self) -> tuple[int, bytes] | None:
        """A sink has to hear of the end, which may leave half a character, line or secret."""
        for number, source in enumerate(self._sources):
            at_end = source.buffer.closed and source.byte_position() == source.buffer.end
            if at_end and number not in self._ended:
                self._ended.add(number)
                return number, b""
        return None

    def _pass_on(self, index: int, data: bytes) -> None:
        output, is_last = self._run.plan.outputs[index], not data
        if (masker := self._maskers.get(index)) is not None:
            data = masker.flush(cut=self._was_cut(index)) if is_last else masker.feed(data)
        if output.captured and output.stream in self._echoes:
            self._echoes[output.stream].put(index, data, is_last)
        for writer in output.writers:
            self._sink(writer).put(index, data, is_last)

    def _was_cut(self, index: int) -> bool:
        state = self._run.state
        return state.outputs[index] is PipePhase.CUT or any(s.terminated for s in state.stages)

    def _sink(self, writer: object) -> Sink:
        if (key := id(writer)) not in self._sinks:
            if isinstance(writer, FilePlan):
                writer = self._run.launch.files[self._run.plan.files.index(writer)].file
            self._sinks[key] = Sink(writer, self._settings)
        return self._sinks[key]

    def _call_for_each(self, texts: Iterator[str], on_line: Callable[[Line], object]) -> None:
        plan = self._run.plan
        index = next(n for n, pipe in enumerate(self._lines) if pipe.waiting(False) is texts)
        stream: Any = plan.outputs[index].stream
        hides = self._settings.mask_output
        is_last = hides and self._lines[index].is_unterminated()
        for text in texts:
            if is_last:
                text = mask_last_line(text, plan.secrets, plan.codec, self._was_cut(index))
            line = Line(masked(plan, text) if hides else text)
            line.stream, line.label = stream, plan.label
            on_line(line)
