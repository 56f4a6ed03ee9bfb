"""Reads a run's output pipes without blocking, into captures and queues."""

from collections.abc import Callable
from functools import partial
from itertools import count

from cuprum._core import events
from cuprum._core.flow import BACKLOG, HOLD, Flow, decide_flow
from cuprum._core.state import Outcome, RunPhase
from cuprum._engine.capture import Capture
from cuprum._engine.job import Job
from cuprum._engine.loop import Loop
from cuprum._engine.queues import Chunk, ChunkQueue
from cuprum._engine.system import Data

# More than any pipe holds, and little enough that a flood cannot prolong a flush.
_LONGEST_FLUSH = 4 << 20


class _Stream:
    """stdout, or the stderr of all stages."""

    def __init__(self, job: Job, number: int) -> None:
        output = job.plan.stderr if number else job.plan.stdout
        self.captured = output.captured
        self.room = None if job.plan.keep else job.plan.max_output
        self.deliveries = job.deliveries if output.delivered else None
        self.backlog = job.backlogs[number]
        self.queues = [queue for queue in (self.deliveries, self.backlog) if queue is not None]
        self.held = False
        self.hold_timer: int | None = None
        self.held_before = False


class Readers:
    def __init__(
        self,
        loop: Loop,
        job: Job,
        ends: list[int],
        emit: Callable[[events.Event], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._loop = loop
        self._system = loop.system
        self._job = job
        self._emit = emit
        self._fail = fail
        self._ends = dict(enumerate(ends))
        self._watched: set[int] = set()
        self._streams = (_Stream(job, 0), _Stream(job, 1))
        self._stream_of = [self._streams[number] for number, _ in job.plan.sources]
        self._order = count()
        self.bytes_read = 0

    @property
    def held(self) -> bool:
        return self._streams[0].held or self._streams[1].held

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
        if (stream := self._stream_of[index]).queues:
            self._queue(stream, index, b"")
        try:
            if index in self._watched:
                self._watched.remove(index)
                self._system.unwatch(end)
        finally:
            self._system.close_end(end)

    def open_indices(self) -> list[int]:
        return list(self._ends)

    def cancel_timers(self) -> None:
        for stream in self._streams:
            if stream.hold_timer is not None:
                self._loop.cancel(stream.hold_timer)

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
        job, stream = self._job, self._stream_of[index]
        self.bytes_read += len(data)
        job.active_at = self._system.now()
        if stream.queues:
            self._queue(stream, index, bytes(data))
            self._review(stream)
        if not stream.captured:
            return
        if (capture := job.captures.get(index)) is None:
            capture = job.captures[index] = Capture(*job.plan.keep or (None,))
        if stream.room is None:
            capture.add(data)
            return
        kept = data[: stream.room]
        capture.add(kept)
        stream.room -= len(kept)
        if len(kept) < len(data):
            capture.dropped += len(data) - len(kept)
            self._emit(events.Aborted(job.active_at, Outcome.OUTPUT_LIMIT))

    def _queue(self, stream: _Stream, index: int, data: bytes) -> None:
        chunk = Chunk(next(self._order), index, data)
        for queue in stream.queues:
            queue.put(chunk)
        self._job.ring()

    # Back-pressure

    def review(self) -> None:
        for stream in self._streams:
            if stream.queues:
                self._review(stream)

    def _review(self, stream: _Stream) -> None:
        ending = self._job.state.phase is not RunPhase.RUNNING
        being_read = [] if stream.deliveries is None else [stream.deliveries]
        hold = False
        if stream.backlog is not None:
            being_read += stream.backlog.taps
            hold = self._review_backlog(stream, stream.backlog, ending)
        hold |= any(decide_flow(q.size, True, False, ending) is Flow.HOLD for q in being_read)
        if hold == stream.held:
            return
        stream.held = hold
        self._job.active_at = self._system.now()
        for index in self._ends:
            if self._stream_of[index] is not stream:
                continue
            if hold and index in self._watched:
                self._watched.remove(index)
                self._system.unwatch(self._ends[index])
            elif not hold and index not in self._watched:
                self._watch(index)

    def _review_backlog(self, stream: _Stream, backlog: ChunkQueue, ending: bool) -> bool:
        flow = decide_flow(backlog.size, backlog.has_reader, stream.held_before, ending)
        if flow is Flow.DROP:
            backlog.drop_down_to(BACKLOG)
        elif flow is Flow.HOLD_BRIEFLY and stream.hold_timer is None:
            until = self._system.now() + HOLD
            stream.hold_timer = self._loop.call_at(until, partial(self._end_hold, stream))
        return flow is Flow.HOLD or flow is Flow.HOLD_BRIEFLY

    def _end_hold(self, stream: _Stream) -> None:
        stream.held_before = True
        try:
            self._review(stream)
        except Exception as error:
            self._fail(error)
