"""Hands output to sinks and ``on_line`` as it arrives."""

import sys
from collections import deque
from enum import Enum, auto

from cuprum._engine.buffer import ChunkQueue
from cuprum._engine.plan import FilePlan
from cuprum._engine.shared import SharedRun
from cuprum._io.framing import LineSplitter
from cuprum._io.sinks import Sink
from cuprum._options.options import Settings

_CHUNKS_AT_A_TIME = 16


class Progress(Enum):
    DONE = auto()
    MORE = auto()
    STALLED = auto()
    LINE_TOO_LONG = auto()


class Delivery:
    def __init__(
        self, job: SharedRun, queue: ChunkQueue, settings: Settings, writers: tuple[object, object]
    ) -> None:
        self._job = job
        self._queue = queue
        self._settings = settings
        self._writers = writers
        self._sinks: dict[int, Sink] = {}
        self._splitters = [LineSplitter(settings) for _ in job.plan.sources if settings.on_line]
        self._lines: deque[str] = deque()
        self._abandoned = False
        for stream, (plan, echo) in enumerate(
            [(job.plan.stdout, sys.stdout), (job.plan.stderr, sys.stderr)]
        ):
            if settings.echo and plan.captured and echo is not None:
                self._sinks[stream] = Sink(echo, settings, text=True)

    def abandon(self) -> None:
        self._abandoned = True

    def step(self) -> Progress:
        if self._abandoned:
            self._queue.take_all()
            return Progress.DONE
        on_line = self._settings.on_line
        for _ in range(_CHUNKS_AT_A_TIME):
            if not all(sink.push() for sink in self._sinks.values()):
                return Progress.STALLED
            while self._lines and on_line is not None:
                on_line(self._lines.popleft())
            if any(splitter.overflowed for splitter in self._splitters):
                return Progress.LINE_TOO_LONG
            chunk = self._queue.take()
            if chunk is None:
                return Progress.DONE
            if sink := self._sink(self._job.plan.sources[chunk.source][0]):
                sink.put(chunk.source, chunk.data)
            if self._splitters:
                self._lines += self._splitters[chunk.source].split(chunk.data)
        return Progress.MORE

    def _sink(self, stream: int) -> Sink | None:
        writer = self._writers[stream]
        if stream not in self._sinks and writer is not None:
            if isinstance(writer, FilePlan):
                writer = self._job.files["stderr" if stream else "stdout"].descriptor
            self._sinks[stream] = Sink(writer, self._settings)
        return self._sinks.get(stream)
