"""What the supervisor and the caller's side share of one run."""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from cuprum._core.state import State
from cuprum._engine.capture import Capture
from cuprum._engine.files import OutputFile
from cuprum._engine.plan import Plan
from cuprum._engine.system import Callback

if TYPE_CHECKING:
    from cuprum._engine.buffer import ChunkQueue, Feed


class Happening(Enum):
    STARTED = auto()
    SIGNALLED = auto()
    EXITED = auto()


class Notice(NamedTuple):
    what: Happening
    at: int
    stage: int | None
    pid: int
    value: int | None = None
    """The signal, or the return code."""


class SharedRun:
    """The supervisor writes here and rings. It no longer writes once ``done`` is set."""

    def __init__(self, plan: Plan, state: State) -> None:
        self.plan = plan
        self.state = state
        self.captures: dict[int, Capture] = {}
        """By index in ``plan.sources``, for those that gave any output."""
        self.notices: deque[Notice] = deque()
        self.files: dict[str, OutputFile] = {}
        self.listeners: list[Callback] = []
        self.feed: Feed | None = None
        self.deliveries: ChunkQueue | None = None
        self.backlogs: Sequence[ChunkQueue | None] = (None, None)
        self.active_at = 0
        """The latest output or heartbeat."""
        self.spawn_error: BaseException | None = None
        self.fault: BaseException | None = None
        """The first error on our own side."""
        self.crashed = False
        """The engine itself failed, so ``state`` stops short of FINISHED."""
        self.finished_at = 0
        self.done = False

    def notify(self) -> None:
        for listener in tuple(self.listeners):
            listener()
