"""Passes a run's output on to the caller's queues, and says when they are too full for more."""

from functools import partial
from itertools import count

from cuprum._core.backpressure import BACKLOG, HOLD, Flow, decide_flow
from cuprum._core.state import RunPhase
from cuprum._engine.buffer import Chunk, ChunkQueue
from cuprum._engine.loop import Loop
from cuprum._engine.plan import is_ours
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Callback, Data


class _Stream:
    """stdout, or the stderr of all stages."""

    def __init__(self, deliveries: ChunkQueue | None, backlog: ChunkQueue | None) -> None:
        self.deliveries = deliveries
        self.backlog = backlog
        self.queues = [queue for queue in (deliveries, backlog) if queue is not None]
        self.hold_timer: int | None = None
        self.held_before = False


class Relay:
    def __init__(self, loop: Loop, job: SharedRun, review: Callback) -> None:
        """Give ``job`` its output queues. ``review`` is called when ``is_full`` may change."""
        self._loop = loop
        self._job = job
        self._review = review
        self._order = count()
        outputs = (job.plan.stdout, job.plan.stderr)
        if any(output.delivered for output in outputs):
            job.deliveries = ChunkQueue(review)
        if job.plan.live:
            job.backlogs = [ChunkQueue(review) if is_ours(each.route) else None for each in outputs]
        self._streams = [
            _Stream(job.deliveries if output.delivered else None, backlog)
            for output, backlog in zip(outputs, job.backlogs, strict=True)
        ]

    def put(self, index: int, data: Data) -> None:
        """``data`` is empty at the end of the pipe."""
        if queues := self._streams[self._job.plan.sources[index][0]].queues:
            chunk = Chunk(next(self._order), index, bytes(data))
            for queue in queues:
                queue.put(chunk)
            self._job.notify()

    def is_full(self, number: int) -> bool:
        stream = self._streams[number]
        ending = self._job.state.phase is not RunPhase.RUNNING
        being_read = [] if stream.deliveries is None else [stream.deliveries]
        full = False
        if stream.backlog is not None:
            being_read += stream.backlog.taps
            full = self._review_backlog(stream, stream.backlog, ending)
        return full or any(
            decide_flow(queue.size, True, False, ending) is Flow.HOLD for queue in being_read
        )

    def cancel_timers(self) -> None:
        for stream in self._streams:
            if stream.hold_timer is not None:
                self._loop.cancel(stream.hold_timer)

    def _review_backlog(self, stream: _Stream, backlog: ChunkQueue, ending: bool) -> bool:
        flow = decide_flow(backlog.size, backlog.has_reader, stream.held_before, ending)
        if flow is Flow.DROP:
            backlog.drop_down_to(BACKLOG)
        elif flow is Flow.HOLD_BRIEFLY and stream.hold_timer is None:
            until = self._loop.system.now() + HOLD
            stream.hold_timer = self._loop.call_at(until, partial(self._end_hold, stream))
        return flow is Flow.HOLD or flow is Flow.HOLD_BRIEFLY

    def _end_hold(self, stream: _Stream) -> None:
        stream.held_before = True
        self._review()
