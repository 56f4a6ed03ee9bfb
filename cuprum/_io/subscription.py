"""A live process's output between the engine's backlog and whoever reads it."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from operator import length_hint

from cuprum._engine.buffer import Chunk, ChunkQueue
from cuprum._io.framing import LineSplitter
from cuprum._options.options import Settings


class Backlog:
    """One stream. It outlives its readers, so that each goes on where the last left off."""

    def __init__(self, name: str, queue: ChunkQueue, settings: Settings) -> None:
        self.name = name
        self.queue = queue
        self.lines: Iterator[str] = iter([])
        """Split, and not yet handed out."""
        self.at_end = False
        """Whether ``lines`` came from the end of the pipe, and so has no line ending."""
        self._settings = settings
        self._splitters: dict[int, LineSplitter] = defaultdict(partial(LineSplitter, settings))
        self._known_drops = 0

    @property
    def missed(self) -> int:
        return self.queue.dropped - self._known_drops

    @property
    def overflowed(self) -> bool:
        return any(splitter.overflowed for splitter in self._splitters.values())

    def unfinished(self) -> list[str]:
        return [text for each in self._splitters.values() if (text := each.unfinished)]

    def holds_text(self) -> bool:
        return bool(length_hint(self.lines) or self.unfinished())

    def split(self, chunk: Chunk, cr: bool) -> bool:
        lines = self._splitters[chunk.source].split(chunk.data, cr)
        self.lines, self.at_end = iter(lines), not chunk.data
        return bool(lines)

    def skip_lines(self, cr: bool) -> None:
        """Skip to the start of the line that is being written now."""
        if self.missed:
            self._splitters.clear()
        self._known_drops = self.queue.dropped
        for chunk in self.queue.take_all():
            self.split(chunk, cr)
        self.lines = iter([])

    def skip_all(self) -> None:
        self.queue.take_all()
        self._splitters.clear()
        self._known_drops = self.queue.dropped
        self.lines = iter([])

    def tap(self) -> "Backlog":
        """A copy to look through without taking anything away. Give it back with ``untap``."""
        tap = Backlog(self.name, self.queue.tap(), self._settings)
        if not self.missed:
            tap.lines = copy.copy(self.lines)
            tap._splitters.update((s, each.clone()) for s, each in self._splitters.items())
        return tap

    def untap(self, tap: "Backlog") -> None:
        self.queue.untap(tap.queue)


def next_chunk(backlogs: Sequence[Backlog]) -> tuple[Backlog, Chunk] | None:
    """The oldest that waits in any of them."""
    heads = [(head.order, n) for n, each in enumerate(backlogs) if (head := each.queue.peek())]
    if not heads:
        return None
    backlog = backlogs[min(heads)[1]]
    chunk = backlog.queue.take()
    return None if chunk is None else (backlog, chunk)


def next_lines(backlogs: Sequence[Backlog], cr: bool) -> Iterator[str] | None:
    """Some lines that are ready. Those that the caller does not take stay for the next."""
    for backlog in backlogs:
        if length_hint(backlog.lines):
            return backlog.lines
    while not any_overflowed(backlogs) and (found := next_chunk(backlogs)):
        if found[0].split(found[1], cr):
            return found[0].lines
    return None


def any_overflowed(backlogs: Sequence[Backlog]) -> bool:
    return any(backlog.overflowed for backlog in backlogs)
