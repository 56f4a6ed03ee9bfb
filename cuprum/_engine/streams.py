"""The supervisor's side of a run's streams: it writes the input and reads the output."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from cuprum._core import events, prompts, requests
from cuprum._core.backpressure import HOLD, Flow, capturable_bytes, decide_flow
from cuprum._core.prompts import InputState
from cuprum._core.state import RunPhase
from cuprum._engine.shared import SharedRun
from cuprum._engine.supervisor import Loop
from cuprum._engine.system import Data

# What a person at a terminal would do by themselves: let it answer queries, and wait for a prompt
# to be ready before they type.

_LONGEST_QUERY = 24


class Terminal:
    """The pseudo-terminal of one run. For the supervisor."""

    def __init__(self, loop: Loop, shared: SharedRun) -> None:
        assert shared.plan.pty is not None
        self.size = shared.plan.pty.rows, shared.plan.pty.columns
        self.is_handed_over = False
        """Whether the user's own terminal sees the output, and so answers for itself."""
        self._system = loop.system
        self._shared = shared
        self._carries_data = shared.plan.pty.raw
        self._unfinished = b""
        self._printed_at: int | None = None
        """When output last came, if any has since the last input."""
        self._ends_a_line = False
        self._holding_since: int | None = None
        self._plain_replies = 0
        """How many outputs in a row have ended a line, with the program then found reading."""

    def on_output(self, screen: int, data: Data) -> None:
        self._printed_at, self._ends_a_line = self._system.now(), data[-1] == ord("\n")
        if self._carries_data or self.is_handed_over:
            return
        text, self._unfinished = self._unfinished + data, b""
        if b"\x1b" in text:
            answers = [prompts.answer_to(each, *self.size) for each in prompts.QUERY.finditer(text)]
            rest = prompts.UNFINISHED_QUERY.search(text[-_LONGEST_QUERY:])
            self._unfinished = rest[0] if rest else b""
            if answers:
                self._system.answer_queries(screen, b"".join(answers))

    def holds_keys(self, keyboard: int) -> bool:
        """Whether input has to wait a moment more. If not, it is taken to be typed now."""
        if not self._ends_a_line:
            self._plain_replies = 0
        elif self._plain_replies >= prompts.REPLIES_TO_TRUST:
            return False
        now = self._system.now()
        if self._holding_since is None:
            self._holding_since = now
        since = min(self._holding_since, now if self._printed_at is None else self._printed_at)
        if self._printed_at is not None and now < since + prompts.LONGEST_HOLD:
            state, tree = self._system.input_state(keyboard), self._shared.launch.tree
            if prompts.holds_keys(state, self._ends_a_line) and tree is not None:
                # It may still be waiting for input, in ``select`` or the like.
                look = self._system.activities(tree, keyboard)
                if not prompts.wants_input(look.processes, state):
                    return True
            self._plain_replies += self._ends_a_line and state.is_line_mode
        self._printed_at = self._holding_since = None
        return False


# Writes a run's input to its first stage, without blocking.

_RETRY = 200_000


class Input:
    """The input that one run has been sent, on its way into the pipe. For the supervisor."""

    def __init__(
        self,
        loop: Loop,
        shared: SharedRun,
        emit: Callable[[events.Event], None],
        fail: Callable[[Exception], None],
        terminal: Terminal | None,
    ) -> None:
        self._loop = loop
        self._system = loop.system
        self._terminal = terminal
        self._is_retry_set = False
        self._shared = shared
        self._emit = emit
        self._fail = fail
        self._pipe: int | None = None
        """None before the first stage has started, and again once the pipe is closed."""
        self._unwritten: deque[Data] = deque()
        self._has_ended = False
        self._is_watched = False

    def add(self, data: bytes) -> None:
        if not self._shared.is_input_closed:
            self._unwritten.append(data)

    def end(self) -> None:
        self._has_ended = True

    def start(self, pipe: int) -> None:
        self._pipe = pipe

    def stop(self) -> None:
        self._set_watched(False)
        self._pipe, self._shared.is_input_closed = None, True
        self._unwritten.clear()
        self._shared.notify()

    def write(self) -> None:
        """Write what the pipe will take now, and have the loop call again when it has room."""
        if self._pipe is None:
            return
        try:
            if self._unwritten and self._terminal and self._terminal.holds_keys(self._pipe):
                self._retry_soon()
                return
            if self._unwritten:
                self._write_some(self._pipe)
            if self._has_ended and not self._unwritten:
                self._emit(events.InputEnded(self._system.now()))
            else:
                self._set_watched(bool(self._unwritten))
        except BrokenPipeError:
            self._emit(events.InputEnded(self._system.now()))
        except Exception as error:
            self._fail(error)

    def state(self) -> InputState | None:
        """None if it is closed, or some of it has still to be written."""
        if self._pipe is not None and not self._unwritten:
            with suppress(OSError):
                return self._system.input_state(self._pipe)
        return None

    def _retry_soon(self) -> None:
        def retry() -> None:
            self._is_retry_set = False
            self.write()

        self._set_watched(False)
        if not self._is_retry_set:
            self._is_retry_set = True
            self._loop.call_at(self._system.now() + _RETRY, retry)

    def _write_some(self, pipe: int) -> None:
        unwritten = self._unwritten
        while unwritten:
            count = self._system.write(pipe, unwritten[0])
            self._shared.input_written += count
            if count < len(unwritten[0]):
                unwritten[0] = memoryview(unwritten[0])[count:]
                break
            unwritten.popleft()
        if not self._has_ended:  # Someone may be waiting for room. At the end, ``stop`` wakes them.
            self._shared.notify()

    def _set_watched(self, wanted: bool) -> None:
        if self._pipe is not None and wanted != self._is_watched:
            self._is_watched = wanted
            if wanted:
                self._system.watch(self._pipe, self.write, True)
            else:
                self._system.unwatch(self._pipe)


# Reads a run's output pipes without blocking, into their captures and buffers.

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
