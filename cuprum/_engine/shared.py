"""Everything that passes between the caller's side of a run and the supervisor thread.

The *caller's side* is whichever threads of the user's program start, feed, read or wait for the
run. It shares one ``SharedRun`` with the supervisor, and no lock. So neither side can block the
other, and a signal handler or a finalizer can use a run at any point.

- To the supervisor, the caller's side sends *messages*, by appending them to the run's inbox. The
  inbox is a deque, whose appends are atomic and keep their order. So if a signal was asked for
  before some input, it is sent before that input is written.
- To the caller's side, the supervisor *publishes*: it sets attributes that only it writes, and then
  calls the run's *listeners*, which wake whoever is waiting.
- Output goes into a ``Buffer`` for those who read it as it arrives, and into a ``Capture`` for the
  result. A reader of a buffer is a *subscriber*, and its position there is a ``Cursor``.
"""

import os
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from io import BytesIO
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from cuprum._core.backpressure import BACKLOG, READ_AHEAD
from cuprum._core.events import BudgetMoved
from cuprum._core.prompts import InputOutputCounts
from cuprum._core.requests import Request
from cuprum._core.state import State
from cuprum._core.usage import EMPTY_LEDGER, ProcessSample
from cuprum._engine.launch import Launch
from cuprum._engine.plan import Plan
from cuprum._engine.system import Data
from cuprum._host.threads import Callback

_SMALL = 4096
"""A chunk of fewer bytes than this is extended by the next read, if that is of the same pipe."""
_SPARE_MEMORY = 16 << 20
"""How much memory a capture leaves free, beyond what it needs in order to grow."""
_start_of = attrgetter("start")


class Chunk(NamedTuple):
    """Some consecutive bytes of one output stream."""

    start: int
    """The offset of the first of these bytes from the start of the stream."""
    order: int
    """The number of the read that brought them. One counter serves all the run's pipes, so that
    stdout and stderr can be merged in the order in which they arrived."""
    data: bytes


class Cursor:
    """A subscriber's position in a ``Buffer``.

    Only the subscriber changes a cursor. The supervisor reads it, to decide which output to drop
    and whether to stop reading the pipe. The rules for that are in ``_core/backpressure.py``.
    """

    def __init__(self, position: int) -> None:
        self.needed = position
        """The subscriber has consumed the bytes before this offset, so they may be dropped."""
        self.seen = position
        """The subscriber has looked at the bytes before this offset, and those after it count as
        unread. It is ahead of ``needed`` while a read holds half a line and waits for the rest."""
        self.readers: set[object] = set()
        """The reads that are in progress. While there is one, we pause the child rather than drop
        its output."""
        self.read_ahead = READ_AHEAD
        """How many unread bytes there may be during a read, before we pause the child."""
        self.backlog = BACKLOG
        """How many unread bytes we keep while nobody is reading."""


class Buffer:
    """The output of one pipe, from the earliest position that a subscriber still needs.

    The supervisor appends and drops output while subscribers read it on other threads, with no
    lock. That is safe because only the supervisor changes the output, each change is a single
    assignment or list operation, and chunks are immutable. The supervisor stores a chunk first,
    then advances ``end``, and sets ``closed`` last of all. So a subscriber that has seen ``end``
    will find the bytes before it, unless they were dropped, and one that has seen ``closed`` knows
    that no more will come.
    """

    def __init__(self) -> None:
        self.cursors: list[Cursor] = []
        """Subscribers add and remove their own cursors, so the supervisor iterates over a copy.
        While there are none, the supervisor stores nothing here."""
        self.end = 0
        """The offset just after the last byte that has been stored."""
        self.closed = False
        self.is_paused = False
        """True while the supervisor has stopped reading the pipe, because a subscriber is too far
        behind. The child blocks once the pipe fills. A subscriber that catches up and finds this
        set has to send ``CURSOR_MOVED``. ``Outputs._review`` explains the race between the two."""
        self.notify_sole_reader: Callback | None = None
        """If this is set, new output wakes that reader alone, and not all who wait for the run."""
        self._chunks: list[Chunk] = []

    @property
    def start(self) -> int:
        """The offset of the oldest byte that has not been dropped."""
        # This races with the first ``append``, so ``end`` is read first. If we found no chunks and
        # only then read ``end``, it might already count the first chunk, which would seem dropped.
        end, chunks = self.end, self._chunks
        return chunks[0].start if chunks else end

    def read(self, position: int, size: int = sys.maxsize) -> Chunk | None:
        """Return up to ``size`` bytes from ``position``, all from one chunk.

        The result is None if the byte at ``position`` has not arrived yet, or has been dropped.
        """
        chunks = self._chunks
        index = bisect_right(chunks, position, key=_start_of)
        if not index:
            return None
        start, order, data = chunks[index - 1]
        data = data[position - start : position - start + size]
        return Chunk(position, order, data) if data else None

    def between(self, start: int, end: int) -> bytes:
        """Return the bytes from ``start`` to ``end``, stopping early at any that are not there."""
        parts = []
        while start < end and (chunk := self.read(start, end - start)):
            parts.append(chunk.data)
            start += len(chunk.data)
        return b"".join(parts)

    # Only the supervisor calls these two.

    def append(self, order: int, data: Data) -> None:
        chunks = self._chunks
        if chunks and chunks[-1].order == order - 1 and len(chunks[-1].data) < _SMALL:
            # Millions of tiny chunks would cost far more memory than their bytes do, so we extend
            # the last one. If another pipe was read in between, that would lose the order.
            chunks[-1] = Chunk(chunks[-1].start, order, chunks[-1].data + data)
        else:
            chunks.append(Chunk(self.end, order, bytes(data)))
        self.end += len(data)

    def drop_before(self, position: int) -> None:
        """Drop the chunks that come before the one that holds ``position``."""
        if (index := bisect_right(self._chunks, position, key=_start_of)) > 1:
            # A subscriber in ``read`` may have found an index in the list and be about to use it.
            # Deleting in place would give it the wrong chunk, so we leave it the old list.
            self._chunks = self._chunks[index - 1 :]


class Capture:
    """The output of one pipe that is kept for the run's result.

    It keeps the first ``head`` bytes and the last ``tail`` bytes, or everything if ``head`` is
    None. The supervisor fills it as it reads.
    """

    def __init__(self, head: int | None, tail: int = 0) -> None:
        self.dropped = 0
        self._head = BytesIO()
        self._head_space_left = head
        self._tail = bytearray()
        self._tail_size = tail
        self._checked_size = _SPARE_MEMORY // 4
        """The head may grow to this size before we check again that there is memory for it."""

    def add(self, data: Data) -> None:
        kept = data[: self._head_space_left]
        if (size := self._head.tell() + len(kept)) > self._checked_size:
            # A BytesIO that fails to grow loses all that it holds. So we first make a throwaway
            # allocation, which raises MemoryError while the output is still safe. It is cheap,
            # since zeroes that are never touched cost only address space.
            bytes(size // 2 + _SPARE_MEMORY)
            self._checked_size = size + size // 8
        self._head.write(kept)
        if self._head_space_left is not None:
            self._head_space_left -= len(kept)
            overflow = len(data) - len(kept)
            self.dropped += max(len(self._tail) + overflow - self._tail_size, 0)
            self._tail += data[len(data) - min(overflow, self._tail_size) :]
            del self._tail[: max(len(self._tail) - self._tail_size, 0)]

    def ends(self) -> tuple[bytes, bytes]:
        """Return the head and the tail. CPython hands over BytesIO's own buffer without copying."""
        return self._head.getvalue(), bytes(self._tail)


_QUOTABLE = 16 << 10
"""How much of the end of a stream we keep for error messages, when the rest goes to a log."""


class ControlMessage(Enum):
    """The messages to the supervisor that carry no data."""

    STAGE_SPAWNED = auto()
    """The launch is not over, but may have started more stages. The supervisor takes charge of any
    new ones, and sets the run's timer."""
    LAUNCH_ENDED = auto()
    """The caller will spawn nothing more, so the supervisor may close the run's descriptors."""
    INPUT_ENDED = auto()
    """No more input will come. The pipe is closed once all that is queued has been written."""
    CURSOR_MOVED = auto()
    """A subscriber has caught up, so a pipe that was held back may be read again."""
    TERMINAL_HANDED_OVER = auto()
    """The user's own terminal is connected to the run's, until ``TERMINAL_TAKEN_BACK``."""
    TERMINAL_TAKEN_BACK = auto()


class Signal(NamedTuple):
    """Asks the supervisor to send a signal to each stage that is still running."""

    number: int
    whole_group: bool


class Resize(NamedTuple):
    """Asks the supervisor to change the size of the run's pseudo-terminal."""

    rows: int
    columns: int


class Heartbeat(NamedTuple):
    """Tells the supervisor that the run made progress at this time, for the idle timeout."""

    at: int


class Checkpoint:
    """Asks the supervisor to empty the output pipes, and to say whether the input has been read.

    The supervisor writes its reply into this object. It sets ``answer`` before ``is_answered``, so
    a caller that sees ``is_answered`` can trust ``answer``.
    """

    def __init__(self) -> None:
        self.answer: InputOutputCounts | None = None
        """Set by the supervisor. It stays None if data is still on its way in either direction."""
        self.is_answered = False


Message: TypeAlias = (
    Checkpoint | Request | BudgetMoved | ControlMessage | Signal | Resize | Heartbeat | bytes
)
"""What the inbox can hold. Plain ``bytes`` are input for the first stage."""


class ProcessEventKind(Enum):
    """What happened to the process of a ``ProcessEvent``."""

    STARTED = auto()
    SIGNALLED = auto()
    EXITED = auto()


class ProcessEvent(NamedTuple):
    """Something that the supervisor did or saw, for the caller's side to tell the observers."""

    what: ProcessEventKind
    at: int
    stage: int | None
    """The index of the stage, or None if the process is not itself a stage."""
    pid: int
    value: int | None = None
    """The signal's number for ``SIGNALLED``, and the return code for ``EXITED``."""


_Wake: TypeAlias = Callable[[int], None]


class SharedRun:
    """The state of one run that both the caller's side and the supervisor can see."""

    def __init__(
        self, launch: Launch, state: State, listeners: list[Callback], wake: _Wake | None = None
    ) -> None:
        self.launch = launch
        self.plan: Plan = launch.plan
        self.listeners = listeners
        """What ``notify`` calls. They usually run on the supervisor, so they must not block."""
        self.inbox: deque[Message] = deque()
        self.wake_supervisor = wake
        """Has the supervisor read the inbox, after a delay in nanoseconds. ``finish`` clears it
        from another thread, so read it only once, into a local variable."""
        self.is_input_announced = False
        """True if the supervisor is already due to read the inbox, so that more input can be queued
        without waking it again. See ``announce_input``."""
        self.notifies_start = launch.plan.notifies_start
        """Whether to wake the caller once the stages have started. It is set before the launch."""
        self.input_queued = 0
        """How many bytes of input have been put in the inbox, by all who write to the run."""

        # The supervisor publishes the rest. The caller's side reads these attributes, and takes
        # events out of ``process_events``.
        self.state = state
        self.buffers = [Buffer() for _ in self.plan.outputs]
        kept = (0, _QUOTABLE) if self.plan.logged else self.plan.keep
        self.captures = [Capture(*kept or (None,)) for _ in self.plan.outputs]
        self.process_events: deque[ProcessEvent] = deque()
        self.input_written = 0
        self.is_input_closed = False
        self.ledger = EMPTY_LEDGER
        """The accounts of the CPU time and memory that the run has used."""
        self.tree: tuple[ProcessSample, ...] = ()
        """The run's processes as they were just before a timeout or a limit ended the run."""
        self.fault: BaseException | None = None
        """The first error in cuprum's own work for this run, such as a failed system call."""
        self.crashed = False
        """True if the supervisor itself failed, so that ``state`` may never reach FINISHED."""
        self.finished_at = 0
        self.done = False
        """True once the supervisor has published all that the result needs. See ``finish``."""

    @property
    def is_inherited(self) -> bool:
        """Whether we are a forked child, which has a copy of its parent's run but no supervisor."""
        return os.getpid() != self.launch.host_pid

    def refuse_if_inherited(self) -> None:
        if os.getpid() != self.launch.host_pid:
            raise RuntimeError("this run belongs to the process that we were forked from")

    def send(self, message: Message) -> None:
        """Put a message in the inbox and wake the supervisor. Any thread or handler may do this.

        The message goes in first, or the supervisor could wake to an empty inbox and sleep again.
        If the run finishes just after our test of ``done``, the message is simply ignored.
        """
        if not self.done:
            self.inbox.append(message)
            if (wake := self.wake_supervisor) is not None:
                wake(0)

    @property
    def input_unwritten(self) -> int:
        """How many bytes of queued input the supervisor has yet to write to the pipe.

        It can be negative for a moment, since ``Feeder`` counts a batch only after queueing it.
        """
        return self.input_queued - self.input_written

    def queue_input(self, data: bytes) -> None:
        """Put input in the inbox without waking the supervisor.

        Waking it costs far more than queueing, so many small pieces can share one
        ``announce_input``.
        """
        # Several threads may send at once. Python can switch threads at a call, so the call must
        # not come between the reading and the writing of the count, or an update could be lost.
        size = len(data)
        self.input_queued += size
        self.inbox.append(data)

    def announce_input(self, delay: int = 0) -> None:
        """Have the supervisor write what has been queued, after so many nanoseconds."""
        # A writer that finds ``is_input_announced`` set skips this call, and so races with the
        # supervisor in ``Executor.read_inbox``. The writer queues its input and then reads the
        # flag. The supervisor clears the flag and then reads the inbox. So either the writer finds
        # the flag clear and announces again, or the supervisor finds the input.
        #
        # We set the flag before we wake the supervisor. Otherwise the supervisor might clear it
        # first, and the flag would stay set with no wake-up to come, which would strand later
        # input.
        self.is_input_announced = True
        if (wake := self.wake_supervisor) is not None:
            wake(delay)

    def report_cursor_moved(self) -> None:
        self.send(ControlMessage.CURSOR_MOVED)

    def notify(self) -> None:
        """Wake all who wait for this run. Call it after making the change that they are to see.

        A waiter adds its listener first, and then checks its condition. We make the change first,
        and then call the listeners. So the waiter either sees the change or is woken.
        """
        # Waiters add and remove their listeners meanwhile. Without the copy, a removal could make
        # us skip another waiter's listener.
        for listener in self.listeners.copy():
            listener()

    def finish(self, state: State, now: int) -> None:
        """Publish the end of the run. The supervisor calls this, or the caller if nothing
        started."""
        # The targets are assigned from left to right, and ``done`` has to be last. A caller that
        # sees it may build the result at once, without waiting to be notified. It is one statement,
        # or an interruption could leave a run that is not done and cannot wake its supervisor.
        self.wake_supervisor, self.state, self.finished_at, self.done = None, state, now, True
        self.notify()
