"""The interface between the engine and an operating system, real or simulated.

``_system`` implements these protocols for POSIX and Windows, and ``testing`` for a simulation.

Methods are called on the supervisor's thread and must not block, unless they say otherwise. Those
that are "for a launch" are called on the caller's thread, while it starts a run.

An *end* is a descriptor of ours for a pipe, a pseudo-terminal or a file that a run uses. A method
that opens one adds it to the run's list of ``ends``, and leaves the closing to the supervisor. A
run's *tree* is its stages and all their descendants, and a *search* finds those that are alive.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeAlias

from cuprum._core.idle import Work
from cuprum._core.limits import ResourceLimits
from cuprum._core.prompts import Activity, InputState
from cuprum._core.state import CleanupScope, RemoteEnd
from cuprum._core.usage import ProcessSample, Rusage
from cuprum._engine.plan import Environment, Plan, PtyPlan, StagePlan
from cuprum._host.gathering import Gatherer
from cuprum._host.threads import Callback

Function: TypeAlias = Callable[[Iterator[bytes]], Gatherer]
"""A stage that is no process: it is given its input, and yields its output."""
Data: TypeAlias = bytes | memoryview
Descriptors: TypeAlias = Mapping[int, int | None]
"""Maps each descriptor of a child to the descriptor of ours that it is to be a copy of. None stands
for the null device."""


class PipeUse(Enum):
    """What a pipe is for, which decides whether our end of it is made non-blocking."""

    FEED = auto()
    """It carries the run's input. We write to it, without blocking."""
    OUTPUT = auto()
    """It carries output. We read from it, without blocking."""
    STAGE = auto()
    """It connects two stages, and we neither read nor write it."""


class Exit(NamedTuple):
    """How a stage ended."""

    returncode: int | None
    lingers: bool
    """True if the stage's process group may still have members, such as background jobs."""
    rusage: Rusage | None = None
    remote: RemoteEnd | None = None


class Child(Protocol):
    """A stage that has started, together with the processes that its signals reach."""

    pid: int

    def watch(self, callback: Callback) -> None:
        """Have ``System.poll`` return ``callback`` whenever the stage may have exited."""

    def reap(self) -> Exit | None:
        """Return how the stage ended, or None if it is still running.

        Once this has returned an ``Exit``, the engine asks for no more signals to this stage.
        """

    def terminate(self, signal: int, whole_group: bool) -> None:
        """Ask the stage to stop, and resume it if it is suspended. Signal 0 only resumes it."""

    def kill(self) -> None: ...

    def send(self, signal: int, whole_group: bool) -> None: ...

    def disown(self) -> None:
        """Let what is left of the stage's process group outlive the run, and this program."""

    def release(self) -> None:
        """Free the handle by which we could kill the stage's group. It can still be reaped
        later."""


class FunctionChild(Child, Protocol):
    """A stage that is a Python function. Its pid is 0, and it ends as soon as it is told to.

    ``watch`` may call back on any thread. ``release`` lets go of the stage's pipes, even if the
    function is still running.
    """

    error: BaseException | None

    @property
    def written(self) -> int:
        """How many bytes it has written. The idle timeout counts them, and no search sees them."""

    def start(self, stdin: int | None, stdout: int | None) -> None:
        """Start the function, with its own copies of these descriptors. For a launch."""


class RemoteChild(Child, Protocol):
    """A stage that runs through a ``Via``, by way of a local *client* such as ssh.

    Its pid is 0, and ``watch`` may call back on any thread.
    """

    error: BaseException | None
    """Why the remote side could not start the program, or why we could not pass its streams on."""
    client_returncode: int | None
    saved: bytearray
    """What a session's script wrote to ``REMOTE_SAVED``. See ``RemotePlan.given``."""

    @property
    def written(self) -> int:
        """How many bytes have passed in and out, which is all that we can see of its work."""

    @property
    def has_started(self) -> bool:
        """Whether the remote side was given the command. If not, the program never ran."""

    @property
    def recent_output(self) -> tuple[bytes, bytes]:
        """The last bytes of the client's stdout and stderr, for an error message to quote.

        The first is empty unless our script never began on the remote machine.
        """

    def start(self, client: str, descriptors: Descriptors) -> None:
        """Spawn the client, and take copies of the stage's descriptors. For a launch."""


class Member(Protocol):
    """A process that a search found. If its pid is reused, signals do not reach the new process."""

    pid: int
    stage: int | None
    """The index in ``ProcessTree.children`` of the stage whose signals reach it, if any do."""
    holds_output: bool | None
    """Whether it can still write to the run's stdout or stderr. None if the system cannot tell."""

    def is_alive(self) -> bool: ...

    def terminate(self, signal: int) -> None: ...

    def kill(self) -> None: ...


class ProcessTree(Protocol):
    """All the processes of one run."""

    @property
    def children(self) -> Sequence[Child]:
        """The stages that have been spawned so far.

        The launch appends to this while the supervisor reads it. A child is appended only once it
        is fully set up, so the supervisor may use any child that it finds here.
        """

    def spawn(self, stage: StagePlan, program: str, descriptors: Descriptors) -> None:
        """Spawn a stage, and block until its ``exec`` is done. For a launch."""

    def recover(self) -> bool:
        """Account for a ``spawn`` that an exception may have interrupted. For a launch.

        If the new process's pid is known, it is added to ``children``. Return True if a process may
        have started whose pid we do not know.
        """

    def close(self) -> None: ...


class Sample(NamedTuple):
    """What the processes of a run are using."""

    processes: tuple[ProcessSample, ...]
    """Each parent comes before its children."""
    cores: int
    """How many cores the tree could keep busy."""
    totals: tuple[ProcessSample, ...] = ()
    """An entry for each stage, if the system keeps totals by stage. The accounts then use these in
    place of ``processes``."""
    drift: int = 0
    """By how many bytes the tree's memory may have changed since its *shares* were last read. A
    share is a process's part of the memory that it has in common with others, and is slow to read.
    """
    on_change: Callable[[Callback], object] | None = None
    """Registers a callback for when it is worth sampling again. Only a simulated system has one."""


class SampleRequest(NamedTuple):
    """Asks for a sample. If nothing has changed, the answer may be ``previous`` itself."""

    limits: ResourceLimits
    previous: Sample | None


class Snapshot:
    """Asks what each process is doing, and for a sample that skips the slow reading of shares.

    A search can hang on a process that is stuck. So its thread appends to ``found`` as it goes, and
    the supervisor can copy what there is at any time, without waiting for the search to end.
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
    """Registers a callback for when it is worth asking again. Only a simulated system has one."""


class Query(NamedTuple):
    """Asks a search for the processes of one run, and says what else to find out about them."""

    tree: ProcessTree
    scope: CleanupScope
    measure: bool = False
    """Whether to add up the work that they have done, for the idle timeout."""
    measurement: SampleRequest | Snapshot | None = None
    """The sample or snapshot to take of them, if any."""


class SearchResult(NamedTuple):
    """The answer to a query."""

    members: Sequence[Member]
    work: Work = Work()
    sample: Sample | None = None
    """The sample that ``Query.measurement`` asked for."""
    unidentified: bool = False
    """True if the search met an orphan that may be the run's, but could not tell. That orphan is
    not among ``members``."""


class System(Protocol):
    """The operating system, as one supervisor uses it.

    A few methods have a default, for a system that inherits from this class and lacks the feature:
    it has no watcher to remove temporary files, no fork, or no way to see what a process waits for.
    """

    def close(self) -> None: ...

    def set_temporary(self, path: str, exists: bool) -> None:
        """Register or unregister a temporary file, which is to be removed if this program dies.

        Any thread may call this.
        """
        return

    def has_temporaries(self) -> bool:
        """Whether any temporary file is registered. If so, the supervisor must not retire."""
        return False

    def forget(self, ends: list[int]) -> None:
        """In a forked child, close the copies of ``ends`` and of the system's own descriptors.

        This must not disturb the parent, whose runs go on.
        """
        return

    def now(self) -> int:
        """Monotonic nanoseconds. Any thread may ask."""

    def poll(self, timeout: int | None) -> Sequence[Callback]:
        """Wait for something that is watched, for ``wake``, or for ``timeout`` nanoseconds.

        Return the callbacks of what is ready. A callback must cope with finding nothing to do.
        """

    def wake(self) -> None:
        """End the wait in ``poll``, or the next wait if none is in progress.

        Any thread may call this, even after ``close``.
        """

    def search(self, queries: Sequence[Query]) -> list[SearchResult]:
        """Find the live processes of several runs in one pass. It may block, on any thread."""

    def is_listening(self, port: int, among: Collection[int] | None = None) -> bool:
        """Whether a loopback port accepts connections, and if ``among`` is given, whether one of
        those processes listens on it. Called on the caller's side."""

    def activities(self, tree: ProcessTree, stdin: int) -> Activities:
        """Find out what the run's processes are waiting for. It is quick, and for any thread.

        ``stdin`` is the end to which we write the run's input.
        """
        return Activities()

    def input_state(self, end: int) -> InputState:
        """Return the state of a pipe or a pseudo-terminal that we write input to."""
        return InputState()

    def answer_queries(self, end: int, answers: bytes) -> None:
        """Type into the pseudo-terminal that we read through ``end``, unless it is in line mode."""

    def resize(self, end: int, rows: int, columns: int) -> None:
        """Set the size of the pseudo-terminal that we read through ``end``."""

    def watch(self, end: int, callback: Callback, writing: bool) -> None:
        """Have ``poll`` return ``callback`` whenever ``end`` is readable, or else writable."""

    def unwatch(self, end: int) -> None: ...

    def read(self, end: int) -> Data | None:
        """Read without blocking. The result is None if nothing has come, and empty at end of file.

        It may be a view of a buffer that the next read overwrites, so copy whatever is to be kept.
        """

    def write(self, end: int, data: Data) -> int:
        """Write without blocking, and return how many bytes were taken, which may be 0.

        If the reader has gone, this raises ``BrokenPipeError``.
        """

    def has_reader(self, end: int) -> bool:
        """Whether the other end of a pipe that we could write to is still open anywhere."""

    def write_now(
        self, end: int, ends: list[int], data: bytes, is_next: Callable[[], bool]
    ) -> bool:
        """Write a short piece of input from the caller's thread, which saves waking the supervisor.

        It writes all of ``data`` and returns True, or writes nothing and returns False. The caller
        then queues the data instead, so a system is free always to return False. ``is_next`` says
        whether all the input that was queued earlier has been written.

        This races with the supervisor, which may close ``end`` at any moment. Its number could then
        pass to another file of the user's program, and our write would go there. So the caller
        first registers as a user of ``end``, and only then checks that it is still in ``ends``.
        ``close_end`` first takes it out of ``ends``, and frees the number only if no user is
        registered. Either the caller sees that it is too late, or the number stays reserved until
        the write is over. Likewise ``write`` takes nothing while a user is registered, and
        ``is_next`` is asked only after registering, so that the two writers cannot mix their data.
        """
        return False

    def discard_end(self, end: int, ends: list[int]) -> None:
        """Take an output pipe out of ``ends``, but keep it open and throw away what arrives.

        The pipe is closed when it reaches its end, or when the system is closed. That keeps a shell
        session's background job from dying of SIGPIPE. Where no such job can write, it is enough to
        close the pipe.
        """
        self.close_end(end, ends)

    def close_end(self, end: int, ends: list[int]) -> None:
        """Close ``end`` and take it out of ``ends``. If it is not in ``ends``, do nothing.

        The caller's side may do this too, if it is the only one that can be using the end.
        """

    # For a launch

    def locate(self, program: str, env: Environment) -> str:
        """Return the path of the program that would be run, or raise ``CannotStart``."""

    def check_directory(self, cwd: str) -> None:
        """Raise CannotStart unless a child could start there."""

    def check_spawnable(self, stage: StagePlan, program: str, thoroughly: bool) -> None:
        """Raise the CannotStart that spawning would, as far as that can be told beforehand."""

    def new_tree(self, plan: Plan, ends: list[int]) -> ProcessTree: ...

    def new_function(self, function: Function) -> FunctionChild: ...

    def data_file(self, data: bytes, ends: list[int]) -> int:
        """Return a descriptor for a new file that holds ``data`` and has no name."""

    def path_of(self, end: int) -> str:
        """The path by which a child that has inherited this descriptor can open it."""

    def let_user_open(self, end: int, user: int) -> None:
        """Let a child that runs as that user open one of our pipes or files by its path."""

    def inherited(self, stream: int) -> int | None:
        """Return our own standard stream 0, 1 or 2 for a child to inherit, or None if it is
        closed."""

    def pipe(self, use: PipeUse, ends: list[int]) -> tuple[int, int]:
        """Open a pipe, and return its read end and its write end."""

    def hold(self, ends: Iterable[int]) -> None:
        """Keep these ends open if this program dies, until the watcher has stopped their run."""
        return

    def pty(self, plan: PtyPlan, tree: ProcessTree, ends: list[int]) -> tuple[int, int, int]:
        """Open a pseudo-terminal. Return the end that we read, the end that we write, and the
        child's."""
