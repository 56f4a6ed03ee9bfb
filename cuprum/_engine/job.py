"""What the supervisor and the caller's side share of one run."""

from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from cuprum._core.state import State
from cuprum._engine.capture import Capture
from cuprum._engine.files import OutputFile
from cuprum._engine.plan import Plan, is_ours
from cuprum._engine.queues import ChunkQueue, Feed
from cuprum._engine.system import Callback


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


class Job:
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

    def open_queues(self, review: Callback, resume_feed: Callback) -> None:
        plan = self.plan
        if plan.fed:
            self.feed = Feed(resume_feed)
        if plan.stdout.delivered or plan.stderr.delivered:
            self.deliveries = ChunkQueue(review)
        if plan.live:
            routes = (plan.stdout.route, plan.stderr.route)
            self.backlogs = [ChunkQueue(review) if is_ours(route) else None for route in routes]

    def ring(self) -> None:
        for listener in tuple(self.listeners):
            listener()
