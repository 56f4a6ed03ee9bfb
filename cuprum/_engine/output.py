"""Reads a run's output pipes without blocking, into their captures and buffers."""

from collections.abc import Callable
from functools import partial
from itertools import count

from cuprum._core import events, requests
from cuprum._core.backpressure import HOLD, Flow, capturable_bytes, decide_flow
from cuprum._core.state import RunPhase
from cuprum._engine.loop import Loop
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Data
from cuprum._engine.terminal import Terminal

# More than any pipe holds, and little enough that a flood cannot prolong a flush.
_LONGEST_FLUSH = 4 << 20


class Outputs:
    """The pipes that we read of one run, by their index in its plan. For the supervisor."""

    def __init__(
        self,
        loop: Loop,
        shared: SharedRun,
        emit: Callable[[events.Event], None],
        fail: Callable[[Exception], None],
        terminal: Terminal | None,
    ) -> None:
        self._terminal = terminal
        self.bytes_read = 0
        self._loop = loop
        self._system = loop.system
        self._shared = shared
        self._emit = emit
        self._fail = fail
        self._ends = dict(shared.launch.outputs)
        self._watched: set[int] = set()
        self._active_at = self._system.now()
        self._order = count()
        self._captured = {"stdout": 0, "stderr": 0}
        self._hold_timers: dict[int, int] = {}
        self._held_before: set[int] = set()

    @property
    def active_at(self) -> int:
        """When output last came. A child that we are holding back is not idle."""
        return self._system.now() if len(self._watched) < len(self._ends) else self._active_at

    def start(self) -> None:
        for index in self._ends:
            self._set_watched(index, True)

    def review_held(self) -> None:
        """Go back to reading each pipe that was held back, if there is room for it now."""
        for index in self._ends.keys() - self._watched:
            self._review(index)

    def resize(self, rows: int, columns: int) -> None:
        if 0 in self._ends:
            self._system.resize(self._ends[0], rows, columns)
        if self._terminal is not None:
            self._terminal.size = rows, columns

    def is_emptied(self) -> bool:
        """Read each pipe once more, and say whether all are now known to be empty."""
        had_more = [index not in self._watched or self._read(index) for index in [*self._ends]]
        return not any(had_more)

    def flush(self, index: int) -> None:
        stop_at = self.bytes_read + _LONGEST_FLUSH
        while self.bytes_read < stop_at and self._read(index):
            pass
        self._emit(events.OutputEnded(self._system.now(), index, False))

    def stop(self, index: int) -> None:
        """Read no more of it."""
        if index in self._hold_timers:
            self._loop.cancel(self._hold_timers[index])
        try:
            self._set_watched(index, False)
        finally:
            self._ends.pop(index, None)
            self._shared.buffers[index].closed = True
            if self._shared.buffers[index].cursors:
                self._shared.notify()

    def _read(self, index: int) -> bool:
        """Whether there may be more."""
        if index not in self._ends:
            return False
        try:
            data = self._system.read(self._ends[index])
            if data:
                if self._terminal is not None and index == 0:
                    self._terminal.on_output(self._ends[0], data)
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
        self.bytes_read += len(data)
        self._active_at = self._system.now()
        buffer = self._shared.buffers[index]
        if buffer.cursors:
            buffer.append(next(self._order), data)
            self._review(index)
            (buffer.notify_sole_reader or self._shared.notify)()
        if self._shared.plan.outputs[index].captured:
            self._capture(index, data)

    def _capture(self, index: int, data: Data) -> None:
        plan, capture = self._shared.plan, self._shared.captures[index]
        stream = plan.outputs[index].stream
        kept = data[: capturable_bytes(self._captured[stream], plan.max_output, bool(plan.keep))]
        try:
            if not isinstance(self._shared.fault, MemoryError):
                capture.add(kept)
        except MemoryError as error:
            self._shared.fault = error.with_traceback(None)
        if isinstance(self._shared.fault, MemoryError):
            kept = b""
        self._captured[stream] += len(kept)
        if len(kept) < len(data):
            capture.dropped += len(data) - len(kept)
            self._emit(requests.for_too_much_output(self._active_at))

    def _review(self, index: int) -> None:
        buffer = self._shared.buffers[index]
        if self._is_full(index):
            # A subscriber tells us of its progress only if it sees ``held``, and may have moved
            # on just before we set it. So look once more afterwards.
            buffer.held = True
            buffer.held = self._is_full(index)
        else:
            buffer.held = False
        self._set_watched(index, not buffer.held)

    def _is_full(self, index: int) -> bool:
        """It also drops what no subscriber needs any more."""
        buffer, ending = (
            self._shared.buffers[index],
            self._shared.state.phase is not RunPhase.RUNNING,
        )
        full, needed = False, buffer.end
        for cursor in buffer.cursors.copy():
            waiting, held_before = buffer.end - cursor.seen, index in self._held_before
            sizes = cursor.backlog, cursor.read_ahead
            flow = decide_flow(waiting, bool(cursor.readers), held_before, ending, *sizes)
            if flow is Flow.HOLD_BRIEFLY and index not in self._hold_timers:
                until = self._system.now() + HOLD
                self._hold_timers[index] = self._loop.call_at(until, partial(self._end_hold, index))
            full = full or flow in (Flow.HOLD, Flow.HOLD_BRIEFLY)
            needed = min(
                needed, buffer.end - cursor.backlog if flow is Flow.DROP else cursor.needed
            )
        buffer.drop_before(needed)
        return full

    def _end_hold(self, index: int) -> None:
        self._held_before.add(index)
        self._review(index)

    def _set_watched(self, index: int, wanted: bool) -> None:
        if wanted and index not in self._watched:
            self._system.watch(self._ends[index], partial(self._read, index), False)
            self._watched.add(index)
            self._active_at = self._system.now()
        elif not wanted and index in self._watched:
            self._watched.remove(index)
            self._system.unwatch(self._ends[index])
