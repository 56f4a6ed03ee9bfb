"""All that passes between the caller's side of a run and the supervisor.

Towards the supervisor there is one way: a message in the run's inbox. A deque is atomic and keeps
its order, so any thread, signal handler or finalizer may send one, and a signal that was asked for
before some input is sent before that input.

The other way, the supervisor publishes: it sets attributes that only it writes, and then calls the
listeners. So neither side ever waits for a lock that the other holds.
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
from cuprum._core.prompts import Exchanged
from cuprum._core.requests import Request
from cuprum._core.state import State
from cuprum._core.usage import EMPTY_LEDGER, ProcessSample
from cuprum._engine.launch import Launch
from cuprum._engine.plan import Plan
from cuprum._engine.system import Data
from cuprum._host.threads import Callback

# The output of one pipe, between the supervisor that reads it and those who want it.
#
# There is no lock. Only the supervisor changes a buffer, and only its subscriber changes a cursor.
# Each change is one assignment or one list operation, so the other side sees all of it or none.

_SMALL = 4096
_SPARE_MEMORY = 16 << 20
_start_of = attrgetter("start")


class Chunk(NamedTuple):
    """Some bytes of a stream."""

    start: int
    """Their position in it."""
    order: int
    """Counts the reads of all the run's pipes, so that their output can be merged as it came."""
    data: bytes


class Cursor:
    """A subscriber's place in a buffer."""

    def __init__(self, position: int) -> None:
        self.needed = position
        """Nothing before this has to be kept."""
        self.seen = position
        """What lies after this is waiting."""
        self.readers: set[object] = set()
        """Who is reading now. While anyone is, we block the child sooner than drop its output."""
        self.read_ahead = READ_AHEAD
        """How much may wait before that."""
        self.backlog = BACKLOG
        """How many bytes may wait while nobody is reading."""


class Buffer:
    """What has been read of a pipe, from the earliest position that a subscriber needs."""

    def __init__(self) -> None:
        self.cursors: list[Cursor] = []
        self.end = 0
        self.closed = False
        self.held = False
        """The pipe is not being read, so the supervisor wants to hear when a cursor moves."""
        self.notify_sole_reader: Callback | None = None
        """If this is set, new output wakes that reader alone, and not all who wait for the run."""
        self._chunks: list[Chunk] = []

    @property
    def start(self) -> int:
        end, chunks = self.end, self._chunks
        return chunks[0].start if chunks else end

    def read(self, position: int, size: int = sys.maxsize) -> Chunk | None:
        """Up to ``size`` bytes from there. None if they have not come yet, or were dropped."""
        chunks = self._chunks
        index = bisect_right(chunks, position, key=_start_of)
        if not index:
            return None
        start, order, data = chunks[index - 1]
        data = data[position - start : position - start + size]
        return Chunk(position, order, data) if data else None

    def between(self, start: int, end: int) -> bytes:
        """Fewer if some have not come yet, or were dropped."""
        parts = []
        while start < end and (chunk := self.read(start, end - start)):
            parts.append(chunk.data)
            start += len(chunk.data)
        return b"".join(parts)

    # The supervisor's side

    def append(self, order: int, data: Data) -> None:
        chunks = self._chunks
        if chunks and chunks[-1].order == order - 1 and len(chunks[-1].data) < _SMALL:
            # Millions of tiny chunks would cost far more memory than their bytes do.
            chunks[-1] = Chunk(chunks[-1].start, order, chunks[-1].data + data)
        else:
            chunks.append(Chunk(self.end, order, bytes(data)))
        self.end += len(data)

    def drop_before(self, position: int) -> None:
        if (index := bisect_right(self._chunks, position, key=_start_of)) > 1:
            # A subscriber's thread may be indexing the old list in ``read``, so we make a new one.
            self._chunks = self._chunks[index - 1 :]


class Capture:
    """What is kept of a pipe for the result: the first ``head`` bytes (all of them, for None) and
    the last ``tail``. The supervisor fills it as it reads."""

    def __init__(self, head: int | None, tail: int = 0) -> None:
        self.dropped = 0
        self._head = BytesIO()
        self._head_space_left = head
        self._tail = bytearray()
        self._tail_size = tail
        self._checked_size = _SPARE_MEMORY // 4

    def add(self, data: Data) -> None:
        kept = data[: self._head_space_left]
        if (size := self._head.tell() + len(kept)) > self._checked_size:
            # A BytesIO that fails to grow loses all that it holds, so ask for the memory first.
            # Untouched zeroes cost only address space.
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
        """The head and the tail. The head is BytesIO's own buffer, not a copy."""
        return self._head.getvalue(), bytes(self._tail)


_QUOTABLE = 16 << 10


class ControlMessage(Enum):
    """The messages that carry nothing."""

    STAGE_SPAWNED = auto()
    """The launch has got further, or has to wait. It is not over."""
    LAUNCH_ENDED = auto()
    """From here on, the run's descriptors are the supervisor's to close."""
    INPUT_ENDED = auto()
    CURSOR_MOVED = auto()
    """A subscriber has caught up, so a pipe that was held back may be read again."""
    TERMINAL_HANDED_OVER = auto()
    TERMINAL_TAKEN_BACK = auto()


class Signal(NamedTuple):
    """Send this to each stage that still runs."""

    number: int
    whole_group: bool


class Resize(NamedTuple):
    """Change the size of the run's pseudo-terminal."""

    rows: int
    columns: int


class Heartbeat(NamedTuple):
    """Count this moment as progress for the idle limit."""

    at: int


class Checkpoint:
    """Asks the supervisor to empty the output pipes, and to say how the input stands."""

    def __init__(self) -> None:
        self.answer: Exchanged | None = None
        """Set by the supervisor. It stays None if data is still on its way in either direction."""
        self.is_answered = False


Message: TypeAlias = (
    Checkpoint | Request | BudgetMoved | ControlMessage | Signal | Resize | Heartbeat | bytes
)


class ProcessEventKind(Enum):
    """The kinds of notice."""

    STARTED = auto()
    SIGNALLED = auto()
    EXITED = auto()


class ProcessEvent(NamedTuple):
    """Something that the supervisor did or saw, for the caller's side to tell the observers."""

    what: ProcessEventKind
    at: int
    stage: int | None
    pid: int
    value: int | None = None
    """The signal, or the return code."""


class SharedRun:
    """One run, from the first message to the last byte of output."""

    def __init__(self, launch: Launch, state: State, listeners: list[Callback]) -> None:
        self.launch = launch
        self.plan: Plan = launch.plan
        self.listeners = listeners
        self._pid = os.getpid()
        self.inbox: deque[Message] = deque()
        self.wake_supervisor: Callable[[int], None] | None = None
        """Has it read the inbox after so many nanoseconds. Until there is one, messages wait."""
        self.is_input_announced = False
        """Set by whoever feeds the run as it wakes the supervisor, which clears it before it reads
        the inbox. Until then more input can be added for nothing, with no second wake-up."""
        self.input_queued = 0
        """How many bytes of input have been put in the inbox, by all who write to the run."""

        # What the supervisor publishes, until it sets ``done``
        self.state = state
        self.buffers = [Buffer() for _ in self.plan.outputs]
        kept = (0, _QUOTABLE) if self.plan.logged else self.plan.keep
        self.captures = [Capture(*kept or (None,)) for _ in self.plan.outputs]
        self.process_events: deque[ProcessEvent] = deque()
        self.input_written = 0
        self.is_input_closed = False
        self.ledger = EMPTY_LEDGER
        self.tree: tuple[ProcessSample, ...] = ()
        """As it was just before a timeout or a limit ended the run."""
        self.fault: BaseException | None = None
        """The first error on our own side."""
        self.crashed = False
        """The supervisor itself failed, so ``state`` stops short of FINISHED."""
        self.finished_at = 0
        self.done = False

    @property
    def is_inherited(self) -> bool:
        """Whether we are a forked child, which has a copy of its parent's run but no supervisor."""
        return os.getpid() != self._pid

    def refuse_if_inherited(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("this run belongs to the process that we were forked from")

    def send(self, message: Message) -> None:
        if not self.done:
            self.inbox.append(message)
            if (wake := self.wake_supervisor) is not None:
                wake(0)

    @property
    def input_unwritten(self) -> int:
        return self.input_queued - self.input_written

    def queue_input(self, data: bytes) -> None:
        """This wakes nobody, so that many small pieces can share one ``announce_input``."""
        self.input_queued += len(data)
        self.inbox.append(data)

    def announce_input(self, delay: int = 0) -> None:
        """Have the supervisor write what has been queued, after so many nanoseconds."""
        self.is_input_announced = True
        if (wake := self.wake_supervisor) is not None:
            wake(delay)

    def report_cursor_moved(self) -> None:
        self.send(ControlMessage.CURSOR_MOVED)

    def notify(self) -> None:
        """Wake all who wait for this run."""
        for listener in self.listeners.copy():
            listener()

    def finish(self, state: State, now: int) -> None:
        """Publish the end. For the supervisor, or for the caller if the run never got one."""
        self.wake_supervisor = None
        self.state, self.finished_at, self.done = state, now, True
        self.notify()
