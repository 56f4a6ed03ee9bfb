"""All that passes between the caller's side of a run and the supervisor.

Towards the supervisor there is one way: a message in the run's inbox. A deque is atomic and keeps
its order, so any thread, signal handler or finalizer may send one, and a signal that was asked for
before some input is sent before that input.

The other way, the supervisor publishes: it sets attributes that only it writes, and then calls the
listeners. So neither side ever waits for a lock that the other holds.
"""

import os
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from cuprum._core.events import BudgetMoved
from cuprum._core.prompts import Exchanged
from cuprum._core.requests import Request
from cuprum._core.state import State
from cuprum._core.usage import EMPTY_LEDGER, ProcessSample
from cuprum._engine.buffer import Buffer, Capture
from cuprum._engine.launch import Launch
from cuprum._engine.plan import Plan
from cuprum._host.callbacks import Callback

_QUOTABLE = 16 << 10


class News(Enum):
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


Message: TypeAlias = Checkpoint | Request | BudgetMoved | News | Signal | Resize | Heartbeat | bytes


class Happening(Enum):
    """The kinds of notice."""

    STARTED = auto()
    SIGNALLED = auto()
    EXITED = auto()


class Notice(NamedTuple):
    """Something that the supervisor did or saw, for the caller's side to tell the observers."""

    what: Happening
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
        self.notices: deque[Notice] = deque()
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
        self.send(News.CURSOR_MOVED)

    def notify(self) -> None:
        """Wake all who wait for this run."""
        for listener in self.listeners.copy():
            listener()

    def finish(self, state: State, now: int) -> None:
        """Publish the end. For the supervisor, or for the caller if the run never got one."""
        self.wake_supervisor = None
        self.state, self.finished_at, self.done = state, now, True
        self.notify()
