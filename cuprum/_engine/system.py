"""What the engine needs from an operating system, real or simulated.

Methods are called on the supervisor's thread and must not block, unless they say otherwise. Those
that a launch calls, on the caller's thread, add each descriptor that they open to the run's list of
``ends``, and leave the closing to the supervisor. An *end* is a descriptor of ours for a pipe, a
pseudo-terminal or a file that a run uses.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeAlias

from cuprum._core.idle import Work
from cuprum._core.limits import ResourceLimits
from cuprum._core.prompts import Activity, InputState
from cuprum._core.state import CleanupScope, RemoteEnd
from cuprum._core.usage import ProcessSample, Rusage
from cuprum._engine.plan import Environment, Plan, PtyPlan, StagePlan
from cuprum._host.threads import Callback

Function: TypeAlias = Callable[[Iterator[bytes]], Generator[bytes, None, None]]
"""A stage that is no process: it is given its input, and yields its output."""
Data: TypeAlias = bytes | memoryview
Descriptors: TypeAlias = Mapping[int, int | None]
"""For each descriptor of a child, the one of ours that it copies. None is the null device."""


class PipeUse(Enum):
    """Who is at the ends of a pipe."""

    FEED = auto()
    """We write, without blocking."""
    OUTPUT = auto()
    """We read, without blocking."""
    STAGE = auto()
    """Between two stages."""


class Exit(NamedTuple):
    """How a stage ended, and whether its process group may still have members."""

    returncode: int | None
    lingers: bool
    rusage: Rusage | None = None
    remote: RemoteEnd | None = None


class Child(Protocol):
    """A stage, with the processes that its signals reach."""

    pid: int

    def watch(self, callback: Callback) -> None:
        """Have ``poll`` hand out ``callback`` whenever the stage may have exited."""

    def reap(self) -> Exit | None:
        """None while it runs. Once it has returned an Exit, no signal is asked for."""

    def terminate(self, signal: int, whole_group: bool) -> None:
        """Ask it to stop, waking it if need be. Signal 0 only wakes it."""

    def kill(self) -> None: ...

    def send(self, signal: int, whole_group: bool) -> None: ...

    def disown(self) -> None: ...

    def release(self) -> None:
        """Free what ties its group to the interpreter. It can still be reaped afterwards."""


class FunctionChild(Child, Protocol):
    """A stage that is a function. Its pid is 0, and it ends as soon as it is told to.

    ``watch`` may call back on any thread. ``release`` lets go of its pipes, even if it still runs.
    """

    error: BaseException | None

    @property
    def written(self) -> int:
        """The bytes that it has written. No search can see them, and they are work."""

    def start(self, stdin: int | None, stdout: int | None) -> None:
        """For a launch. It takes copies of the descriptors."""


class RemoteChild(Child, Protocol):
    """A stage that runs somewhere else. Its pid is 0, and ``watch`` may call back on any thread."""

    error: BaseException | None
    """Why the remote side could not start it, or why we could not pass its streams on."""
    client_returncode: int | None
    saved: bytearray
    """See ``RemotePlan.given``."""

    @property
    def written(self) -> int:
        """The bytes that it has read and written, which are all that we see of its work."""

    @property
    def recent_output(self) -> tuple[bytes, bytes]:
        """The ends of the client's stdout, if the remote side never began, and of its stderr."""

    def start(self, client: str, descriptors: Descriptors) -> None:
        """For a launch. It takes copies of the descriptors."""


class Member(Protocol):
    """A process that a search found. Signals never reach a later holder of its pid."""

    pid: int
    stage: int | None
    holds_output: bool | None
    """As in ``FoundProcess``."""

    def is_alive(self) -> bool: ...

    def terminate(self, signal: int) -> None: ...

    def kill(self) -> None: ...


class ProcessTree(Protocol):
    """All the processes of one run."""

    @property
    def children(self) -> Sequence[Child]:
        """The stages so far. The launch adds to it while the supervisor reads it."""

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        """For a launch. It blocks until ``exec`` is done."""

    def recover(self) -> bool:
        """For a launch whose ``spawn`` may have been interrupted: add the process, if its pid is
        known. True if one may have started whose pid is not."""

    def close(self) -> None: ...


class Sample(NamedTuple):
    """What the processes of a run are using."""

    processes: tuple[ProcessSample, ...]
    """Each parent comes before its children."""
    cores: int
    """How many cores the tree could keep busy."""
    totals: tuple[ProcessSample, ...] = ()
    """One for each stage, if the system keeps such totals. They count in place of ``processes``."""
    drift: int = 0
    """By how much its memory may have grown since the shares were last read."""
    on_change: Callable[[Callback], object] | None = None
    """Asks for a call when it is worth sampling again. Only a simulated system can know that."""


class Probe(NamedTuple):
    """Asks for a sample. If nothing has changed, the answer may be ``previous`` itself."""

    limits: ResourceLimits
    previous: Sample | None


class Snapshot:
    """Asks for a sample without shares, and for what each process is doing.

    The search adds to ``found`` as it goes, so that the supervisor can take what there is.
    """

    def __init__(self, stdin: int | None) -> None:
        self.stdin = stdin
        """A descriptor of ours for the pipe or file that is the run's input."""
        self.found: list[ProcessSample] = []
        self.is_wanted = True
        """The supervisor clears this once it has taken what there is, so the search can stop."""


class Activities(NamedTuple):
    """What the processes of a run are doing. There are none if the system cannot tell."""

    processes: Sequence[Activity] = ()
    on_change: Callable[[Callback], object] | None = None
    """As in a ``Sample``."""


class Query(NamedTuple):
    """Which processes of a run to look for, and whether to measure their work."""

    tree: ProcessTree
    scope: CleanupScope
    measure: bool = False
    look: Probe | Snapshot | None = None


class SearchResult(NamedTuple):
    """The answer to a query."""

    members: Sequence[Member]
    work: Work = Work()
    sample: Sample | None = None
    """The answer to ``look``."""
    unidentified: bool = False
    """There is an orphan that may be the run's, and we could not tell. It is not a member."""


class System(Protocol):
    """The operating system, as one supervisor uses it."""

    def close(self) -> None: ...

    def set_temporary(self, path: str, exists: bool) -> None:
        """While it exists, the file is to be removed if the interpreter dies. From any thread."""

    def has_temporaries(self) -> bool: ...

    def forget(self, ends: list[int]) -> None:
        """In a forked child: close its copies of ``ends`` and of our own, and disturb nothing."""

    def now(self) -> int:
        """Monotonic nanoseconds. Any thread may ask."""

    def poll(self, timeout: int | None) -> Sequence[Callback]:
        """Wait for what is watched, or for ``wake``. A callback may be handed out needlessly."""

    def wake(self) -> None:
        """End the wait in ``poll``. Any thread may call this, even after ``close``."""

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        """Find the live processes of several runs in one pass. It may block, on any thread."""

    def is_listening(self, port: int, among: Collection[int] | None = None) -> bool:
        """Whether a loopback port accepts connections, and if ``among`` is given, whether one of
        those processes listens on it. Called on the caller's side."""

    def activities(self, tree: ProcessTree, stdin: int) -> Activities:
        """``stdin`` is the end to which we write the run's input. It is quick, on any thread."""

    def input_state(self, end: int) -> InputState:
        """That of a pipe or a pseudo-terminal that we write to."""

    def answer_queries(self, end: int, answers: bytes) -> None:
        """Type into the pseudo-terminal that we read through ``end``, unless it is in line mode."""

    def resize(self, end: int, rows: int, columns: int) -> None:
        """Set the size of the pseudo-terminal that we read through ``end``."""

    def watch(self, end: int, callback: Callback, writing: bool) -> None: ...

    def unwatch(self, end: int) -> None: ...

    def read(self, end: int) -> Data | None:
        """Empty at the end, None if there is nothing yet. Valid until the next read."""

    def write(self, end: int, data: Data) -> int:
        """How much was taken, or BrokenPipeError."""

    def has_reader(self, end: int) -> bool:
        """Whether the other end of a pipe that we could write to is still open anywhere."""

    def write_now(
        self, end: int, ends: list[int], data: bytes, is_next: Callable[[], bool]
    ) -> bool:
        """Write all of it or none, from the caller's thread, if ``is_next`` still holds by then."""

    def discard_end(self, end: int, ends: list[int]) -> None:
        """Take it out of ``ends``, and drop what it brings until it ends or the system closes."""

    def close_end(self, end: int, ends: list[int]) -> None:
        """Close it, and take it out of ``ends``."""

    # For a launch

    def locate(self, program: str, env: Environment) -> str:
        """The path that would be run, or CannotStart."""

    def check_directory(self, cwd: str) -> None:
        """Raise CannotStart unless a child could start there."""

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        """Raise the CannotStart that spawning would, as far as that can be told beforehand."""

    def new_tree(self, plan: Plan, ends: list[int]) -> ProcessTree: ...

    def new_function(self, function: Function) -> FunctionChild: ...

    def data_file(self, data: bytes, ends: list[int]) -> int:
        """A file with no name that holds ``data``."""

    def path_of(self, end: int) -> str:
        """The path by which a child that has inherited this descriptor can open it."""

    def let_user_open(self, end: int, user: int) -> None:
        """Let a child that runs as that user open one of our pipes or files by its path."""

    def inherited(self, stream: int) -> int | None:
        """Our own standard stream 0, 1 or 2, or None if it is closed."""

    def pipe(self, use: PipeUse, ends: list[int]) -> tuple[int, int]:
        """The read end and the write end."""

    def pty(self, plan: PtyPlan, tree: ProcessTree, ends: list[int]) -> tuple[int, int, int]:
        """The end that we read, the end that we write, and the child's."""
