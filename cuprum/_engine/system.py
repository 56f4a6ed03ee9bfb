"""What the engine needs from an operating system, real or simulated.

Methods are called on the supervisor's thread and must not block, except those marked "may block",
which are called on a worker's.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from subprocess import DEVNULL
from typing import NamedTuple, Protocol, TypeAlias

from cuprum._core.idle import Work
from cuprum._core.state import Reach
from cuprum._engine.plan import Plan, StagePlan

Callback: TypeAlias = Callable[[], object]
Data: TypeAlias = bytes | memoryview


class Obstacle(Enum):
    NOT_FOUND = auto()
    NOT_EXECUTABLE = auto()
    NOT_ALLOWED = auto()
    OTHER = auto()


class CannotStart(Exception):
    """Why a stage cannot be spawned, in words for the user."""

    def __init__(self, obstacle: Obstacle, reason: str, errno: int | None, path: str | None):
        super().__init__(reason)
        self.obstacle = obstacle
        self.errno = errno
        self.path = path


class PipeUse(Enum):
    FEED = auto()
    """We write, without blocking."""
    OUTPUT = auto()
    """We read, without blocking."""
    STAGE = auto()
    """Between two stages."""


class Stdio(NamedTuple):
    """A child's streams. None is the null device."""

    stdin: int | None
    stdout: int | None
    stderr: int | None
    pty: int | None = None
    """Our end of the pseudo-terminal that is its stdout, and is to be its controlling terminal."""
    joined: bool = False
    """Whether its stdout is a pipe to the next stage."""

    def for_popen(self) -> list[int]:
        return [DEVNULL if end is None else end for end in self[:3]]


class Exit(NamedTuple):
    returncode: int | None
    lingers: bool


class Child(Protocol):
    """A stage, with the processes that its signals reach."""

    pid: int

    def watch(self, callback: Callback) -> None:
        """Have ``poll`` hand out ``callback`` whenever the stage may have exited."""

    def reap(self) -> Exit | None:
        """None while it runs. Once it has returned an Exit, no signal is asked for."""

    def terminate(self, signal: int) -> None:
        """Ask it to stop, waking it if need be. Signal 0 only wakes it."""

    def kill(self) -> None: ...

    def send(self, signal: int) -> None: ...

    def disown(self) -> None: ...

    def release(self) -> None:
        """Free what ties its group to the interpreter. It can still be reaped afterwards."""


class Member(Protocol):
    """A process that a search found. Signals never reach a later holder of its pid."""

    pid: int
    stage: int | None

    def terminate(self, signal: int) -> None: ...

    def kill(self) -> None: ...


class ProcessTree(Protocol):
    """All the processes of one run."""

    def spawn(self, stage: StagePlan, program: str, stdio: Stdio) -> Child:
        """May block."""

    def close(self) -> None: ...


class Query(NamedTuple):
    tree: ProcessTree
    reach: Reach
    measure: bool = False


class SearchResult(NamedTuple):
    members: Sequence[Member]
    work: Work = Work()


class System(Protocol):
    def open(self) -> None:
        """Get ready to poll."""

    def close(self) -> None: ...

    def forget(self) -> None:
        """In a forked child: drop the copies of our descriptors, and disturb nothing."""

    def now(self) -> int: ...

    def poll(self, timeout: int | None) -> Sequence[Callback]:
        """Wait for what is watched, or for ``wake``. A callback must bear a needless call."""

    def wake(self) -> None:
        """From any thread."""

    def locate(self, program: str, env: Mapping[str, str]) -> str:
        """The path that would be run, or CannotStart. May block."""

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        """Raise the CannotStart that spawning would, as far as can be foreseen. May block."""

    def new_tree(self, plan: Plan) -> ProcessTree:
        """May block."""

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        """Find the live processes of several runs in one pass. May block."""

    def is_listening(self, port: int) -> bool:
        """Whether a loopback port accepts connections. Called on the caller's side."""

    def inherited(self, stream: int) -> int | None:
        """Our own standard stream 0, 1 or 2, or None if it is closed."""

    def pipe(self, use: PipeUse) -> tuple[int, int]:
        """The read end and the write end."""

    def stock_up(self) -> None:
        """Make what the next run is likely to need, while this one's child is starting."""

    def pty(self) -> tuple[int, int, int]:
        """The end that we read, the end that we write, and the child's."""

    def watch(self, end: int, callback: Callback, writing: bool) -> None: ...

    def unwatch(self, end: int) -> None: ...

    def read(self, end: int) -> Data | None:
        """Empty at the end, None if there is nothing yet. Valid until the next read."""

    def write(self, end: int, data: Data) -> int:
        """How much was taken, or BrokenPipeError."""

    def close_end(self, end: int) -> None: ...
