"""Hands output to sinks and ``on_line`` as it arrives."""

import sys
from enum import Enum, auto

from cuprum._engine.handover import Handover
from cuprum._engine.plan import FilePlan
from cuprum._io.framing import Lines, any_overflowed, next_chunk, next_lines
from cuprum._io.sinks import Sink
from cuprum._io.subscription import Subscription
from cuprum._options.routing import Routes
from cuprum._options.settings import Settings

_STEPS_AT_A_TIME = 16


class Progress(Enum):
    """How far a step of delivery got."""

    DONE = auto()
    MORE = auto()
    STALLED = auto()
    LINE_TOO_LONG = auto()


class Delivery:
    """The subscribers that a run's options ask for. It runs the user's code, in the run's home."""

    def __init__(self, handover: Handover, settings: Settings, routes: Routes) -> None:
        self._run = run = handover.run
        self._settings = settings
        self._sources: list[Subscription] = []
        self._streams: list[str] = []
        """For each source, the stream that it belongs to."""
        self._ended: set[int] = set()
        self._lines: list[Lines] = []
        self._sinks: dict[str, Sink] = {}
        self._writers = {name: route.writer for name, route in routes.outputs.items()}

        def subscribe(index: int) -> Subscription:
            source = Subscription(run.buffers[index], settings, handover.notify)
            source.cursor.readers.add("delivery")
            source.open()
            return source

        for index, (stream, _, captured) in enumerate(run.plan.outputs):
            if settings.echo and captured and getattr(sys, stream) is not None:
                self._sinks[stream] = Sink(getattr(sys, stream), settings, text=True)
            if stream in self._sinks or self._writers[stream] is not None:
                self._sources.append(subscribe(index))
                self._streams.append(stream)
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
            if not all(sink.push() for sink in self._sinks.values()):
                return Progress.STALLED
            chunk = next_chunk(self._sources) or self._next_ending()
            if chunk is not None:
                self._sink(self._streams[chunk[0]]).put(*chunk)
            if (lines := next_lines(self._lines, False)) and self._settings.on_line:
                for line in lines:
                    self._settings.on_line(line)
            elif any_overflowed(self._lines):
                return Progress.LINE_TOO_LONG
            elif chunk is None:
                return Progress.DONE
        return Progress.MORE

    def _next_ending(self) -> tuple[int, bytes] | None:
        """A sink that decodes has to hear of the end, which may leave half a character."""
        for number, source in enumerate(self._sources):
            at_end = source.buffer.closed and source.byte_position() == source.buffer.end
            if at_end and number not in self._ended:
                self._ended.add(number)
                return number, b""
        return None

    def _sink(self, stream: str) -> Sink:
        if stream not in self._sinks:
            writer = self._writers[stream]
            if isinstance(writer, FilePlan):
                writer = self._run.launch.files[self._run.plan.files.index(writer)].file
            self._sinks[stream] = Sink(writer, self._settings)
        return self._sinks[stream]
