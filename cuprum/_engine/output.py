"""Reads a run's output pipes without blocking, into captures and the relay."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from cuprum._core import events
from cuprum._core.state import Outcome
from cuprum._engine.capture import Capture
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Data, System

if TYPE_CHECKING:
    from cuprum._engine.relay import Relay

# More than any pipe holds, and little enough that a flood cannot prolong a flush.
_LONGEST_FLUSH = 4 << 20


class Readers:
    def __init__(
        self,
        system: System,
        job: SharedRun,
        ends: list[int],
        relay: "Relay | None",
        emit: Callable[[events.Event], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._system = system
        self._job = job
        self._ends = dict(enumerate(ends))
        self._relay = relay
        self._emit = emit
        self._fail = fail
        self._watched: set[int] = set()
        self._room = [None if job.plan.keep else job.plan.max_output] * 2
        """For stdout, and for the stderr of all stages."""
        self.held: set[int] = set()
        """The streams that we have stopped reading."""
        self.bytes_read = 0

    def start(self) -> None:
        for index in self._ends:
            self._watch(index)

    def flush(self, index: int) -> None:
        stop_at = self.bytes_read + _LONGEST_FLUSH
        while self.bytes_read < stop_at and self._read(index):
            pass
        self._emit(events.OutputEnded(self._system.now(), index, False))

    def close(self, index: int) -> None:
        end = self._ends.pop(index)
        if self._relay is not None:
            self._relay.put(index, b"")
        try:
            if index in self._watched:
                self._watched.remove(index)
                self._system.unwatch(end)
        finally:
            self._system.close_end(end)

    def open_indices(self) -> list[int]:
        return list(self._ends)

    def review(self) -> None:
        if self._relay is not None:
            for stream in (0, 1):
                self._hold(stream, self._relay.is_full(stream))

    def _watch(self, index: int) -> None:
        self._system.watch(self._ends[index], partial(self._read, index), False)
        self._watched.add(index)

    def _read(self, index: int) -> bool:
        """Whether there may be more."""
        if index not in self._ends:
            return False
        try:
            data = self._system.read(self._ends[index])
            if data:
                self._store(index, data)
                return True
        except Exception as error:
            self._fail(error)
            self._emit(events.OutputEnded(self._system.now(), index, False))
            return False
        if data is not None:
            self._emit(events.OutputEnded(self._system.now(), index, True))
        return False

    def _store(self, index: int, data: Data) -> None:
        job = self._job
        stream, _ = job.plan.sources[index]
        self.bytes_read += len(data)
        job.active_at = self._system.now()
        if self._relay is not None:
            self._relay.put(index, data)
            self._hold(stream, self._relay.is_full(stream))
        if not (job.plan.stderr if stream else job.plan.stdout).captured:
            return
        if (capture := job.captures.get(index)) is None:
            capture = job.captures[index] = Capture(*job.plan.keep or (None,))
        if (room := self._room[stream]) is None:
            capture.add(data)
            return
        kept = data[:room]
        capture.add(kept)
        self._room[stream] = room - len(kept)
        if len(kept) < len(data):
            capture.dropped += len(data) - len(kept)
            self._emit(events.Aborted(job.active_at, Outcome.OUTPUT_LIMIT))

    def _hold(self, stream: int, hold: bool) -> None:
        if hold == (stream in self.held):
            return
        self.held ^= {stream}
        self._job.active_at = self._system.now()
        for index, end in self._ends.items():
            if self._job.plan.sources[index][0] != stream:
                continue
            if hold and index in self._watched:
                self._watched.remove(index)
                self._system.unwatch(end)
            elif not hold and index not in self._watched:
                self._watch(index)
