"""The supervisor's side of a run's streams: it writes the input and reads the output.

``Input`` writes to the first stage, and ``Outputs`` reads the pipes that lead back to us. If the
run has a pseudo-terminal, both consult its ``Terminal``. All three are used only on the
supervisor's thread, so nothing here may block.

To *hold* a pipe is to stop reading it, because a subscriber has fallen behind. The pipe then fills
up, and the child blocks in its next write until we read again.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

from cuprum._core import events, prompts, requests
from cuprum._core.backpressure import HOLD, Flow, capturable_bytes, decide_flow
from cuprum._core.prompts import InputState
from cuprum._core.state import RunPhase
from cuprum._engine.loop import Loop
from cuprum._engine.shared import SharedRun
from cuprum._engine.system import Data
from cuprum._host.threads import Callback

_LONGEST_QUERY = 24
"""How many bytes at the end of a read we search for the first half of a query to the terminal."""


class Terminal:
    """Does for a run's pseudo-terminal what a real terminal and the person at it would do.

    It answers the program's *queries*, the escape sequences that ask for the cursor's position and
    the like. And it delays input until a program that has printed a prompt is ready to read. The
    rules for both are in ``_core/prompts.py``.
    """

    def __init__(self, loop: Loop, shared: SharedRun) -> None:
        assert shared.plan.pty is not None
        self.size = shared.plan.pty.rows, shared.plan.pty.columns
        self.is_handed_over = False
        """True while the user's own terminal sees the output, and so answers the queries itself."""
        self._system = loop.system
        self._shared = shared
        self._carries_data = shared.plan.pty.raw
        """A raw terminal carries arbitrary bytes, in which nothing should be taken for a query."""
        self._unfinished = b""
        """The start of a query that the last read cut in two."""
        self._printed_at: int | None = None
        """When output last came, if any has since the last input."""
        self._ends_a_line = False
        self._holding_since: int | None = None
        self._plain_replies = 0
        """How many times in a row the program's output ended with a newline, and the program was
        then ready for input. After a few, we skip the slow check for such output."""

    def on_output(self, screen: int, data: Data) -> None:
        """Note that the program has printed ``data``, and answer any queries in it.

        ``screen`` is the descriptor from which we read the terminal.
        """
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

    def should_delay_input(self, keyboard: int) -> bool:
        """Return True if input has to wait a moment more. After False, the caller must write it.

        A program that asks for a password prints its prompt, discards what has been typed, and only
        then reads. Input that we wrote as soon as we saw the prompt could be lost. So we wait until
        the program is reading, but for no longer than ``prompts.LONGEST_INPUT_DELAY``.

        ``keyboard`` is the descriptor to which we write the input.
        """
        if not self._ends_a_line:
            self._plain_replies = 0
        elif self._plain_replies >= prompts.REPLIES_TO_TRUST:
            return False
        now = self._system.now()
        if self._holding_since is None:
            self._holding_since = now
        since = min(self._holding_since, now if self._printed_at is None else self._printed_at)
        if self._printed_at is not None and now < since + prompts.LONGEST_INPUT_DELAY:
            state, tree = self._system.input_state(keyboard), self._shared.launch.tree
            if prompts.should_delay_input(state, self._ends_a_line) and tree is not None:
                # The program is not seen to be in ``read``, but it may be waiting for input in
                # ``select`` or the like.
                look = self._system.activities(tree, keyboard)
                if not prompts.wants_input(look.processes, state):
                    return True
            self._plain_replies += self._ends_a_line and state.is_line_mode
        self._printed_at = self._holding_since = None
        return False


_RETRY = 200_000
"""How many nanoseconds to wait before asking again whether a terminal is ready for input."""


@dataclass(eq=False, repr=False)
class _Pipes:
    """What both directions of a run's streams are given by its executor."""

    _loop: Loop
    _shared: SharedRun
    _emit: Callable[[events.Event], None]
    _fail: Callable[[Exception], None]
    _terminal: Terminal | None

    def __post_init__(self) -> None:
        self._system = self._loop.system


class Input(_Pipes):
    """Writes a run's input to its first stage, as fast as the pipe takes it.

    The caller's thread may also write a short piece straight to the same pipe, when nothing is
    queued. ``System.write_now`` explains how the two keep out of each other's way.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pipe: int | None = None
        """The descriptor to write to. It is None until the first stage starts, and after
        ``stop``."""
        self._unwritten: deque[Data] = deque()
        self._has_ended = False
        """True once the caller has said that no more input will come. Some may be unwritten yet."""
        self._is_watched = False

    def add(self, data: bytes) -> None:
        if not self._shared.is_input_closed:
            self._unwritten.append(data)

    def end(self) -> None:
        self._has_ended = True

    def start(self, pipe: int) -> None:
        self._pipe = pipe

    def stop(self) -> None:
        """Write no more, and drop what is unwritten. The executor closes the pipe afterwards."""
        self._set_watched(False)
        self._pipe, self._shared.is_input_closed = None, True
        self._unwritten.clear()
        self._shared.notify()

    def write(self) -> None:
        """Write what the pipe will take now, and have the loop call again when it has room."""
        if self._pipe is None:
            return
        try:
            if self._unwritten and self._terminal and self._terminal.should_delay_input(self._pipe):
                self._set_watched(False)
                return self._loop.call_at(self._system.now() + _RETRY, self.write)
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
        """Return what the pipe or terminal says of our input, such as whether any is unread.

        The result is None if the pipe is closed, or if we still have input to write to it.
        """
        if self._pipe is not None and not self._unwritten:
            with suppress(OSError):
                return self._system.input_state(self._pipe)
        return None

    def _write_some(self, pipe: int) -> None:
        unwritten = self._unwritten
        while unwritten:
            count = self._system.write(pipe, unwritten[0])
            # We count the bytes only once they are in the pipe. A caller writes directly as soon as
            # the count shows nothing unwritten, and must not get ahead of these bytes.
            self._shared.input_written += count
            if count < len(unwritten[0]):
                unwritten[0] = memoryview(unwritten[0])[count:]
                break
            unwritten.popleft()
        # A writer may be waiting for room. Once the input has ended, ``stop`` will wake it instead.
        if not self._has_ended:
            self._shared.notify()

    def _set_watched(self, wanted: bool) -> None:
        if self._pipe is not None and wanted != self._is_watched:
            self._is_watched = wanted
            if wanted:
                self._system.watch(self._pipe, self.write, True)
            else:
                self._system.unwatch(self._pipe)


# The most that ``Outputs.flush`` reads. It is more than any pipe holds, yet a child that never
# stops writing cannot keep the flush going.
_LONGEST_FLUSH = 4 << 20


class Outputs(_Pipes):
    """Reads a run's output pipes into their captures and buffers.

    A pipe is known by its index in ``Plan.outputs``.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.bytes_read = 0
        self._ends = dict(self._shared.launch.outputs)
        """The descriptor of each pipe that we have not finished with."""
        self._watched: set[int] = set()
        """The pipes that we are reading. Any other pipe in ``_ends`` is being held."""
        self._active_at = self._system.now()
        self._order = count()
        self._captured = {"stdout": 0, "stderr": 0}
        self._hold_timers: dict[int, Callback] = {}
        self._held_before: set[int] = set()
        """A pipe whose backlog fills while nobody is reading is held once, for ``HOLD``, in case a
        reader is about to begin. These pipes have had that chance, so their old output is dropped.
        """

    @property
    def active_at(self) -> int:
        """When output last came, for the idle timeout.

        While we hold a pipe this is the present time, since the child's silence is our own doing.
        """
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
        """Read each pipe once more, and return whether all of them turned out to be empty.

        A pipe that we are holding is not read, and counts as not empty.
        """
        had_more = [index not in self._watched or self._read(index) for index in [*self._ends]]
        return not any(had_more)

    def flush(self, index: int) -> None:
        """Read what the pipe holds now, without waiting for its end, and report it as ended."""
        stop_at = self.bytes_read + _LONGEST_FLUSH
        while self.bytes_read < stop_at and self._read(index):
            pass
        self._emit(events.OutputEnded(self._system.now(), index, False))

    def stop(self, index: int) -> None:
        """Stop reading a pipe for good, and tell its subscribers that no more output will come."""
        if index in self._hold_timers:
            self._loop.call_at(None, self._hold_timers.pop(index))
        try:
            self._set_watched(index, False)
        finally:
            self._ends.pop(index, None)
            self._shared.buffers[index].closed = True
            if self._shared.buffers[index].cursors:
                self._shared.notify()

    def _read(self, index: int) -> bool:
        """Read from a pipe once. Return True if that brought data, so that there may be more."""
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
        """Keep output for the result. If it exceeds ``max_output`` or the memory, end the run."""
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
        """Hold a pipe or go on reading it, according to how far behind its subscribers are."""
        buffer = self._shared.buffers[index]
        buffer.is_paused = self._is_full(index)
        if buffer.is_paused:
            # This races with a subscriber that is catching up. It moves its cursor, then reads
            # ``is_paused``, and wakes us only if that is set. If it did both just after our check
            # above, nobody would ever wake us, and the child would stay blocked. So we set
            # ``is_paused`` and then check the cursors again. Either we see the move, or the
            # subscriber sees ``is_paused``.
            buffer.is_paused = self._is_full(index)
        self._set_watched(index, not buffer.is_paused)

    def _is_full(self, index: int) -> bool:
        """Return whether any subscriber is so far behind that the pipe has to be held.

        Along the way, this drops the output that need not be kept, and sets the timer that ends a
        brief hold.
        """
        buffer = self._shared.buffers[index]
        ending = self._shared.state.phase is not RunPhase.RUNNING
        full, needed = False, buffer.end
        for cursor in buffer.cursors.copy():
            waiting, held_before = buffer.end - cursor.seen, index in self._held_before
            sizes = cursor.backlog, cursor.read_ahead
            flow = decide_flow(waiting, bool(cursor.readers), held_before, ending, *sizes)
            if flow is Flow.HOLD_BRIEFLY and index not in self._hold_timers:
                self._hold_timers[index] = partial(self._end_hold, index)
                self._loop.call_at(self._system.now() + HOLD, self._hold_timers[index])
            full = full or flow in (Flow.HOLD, Flow.HOLD_BRIEFLY)
            oldest = buffer.end - cursor.backlog if flow is Flow.DROP else cursor.needed
            needed = min(needed, oldest)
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
