"""A run as the engine is asked for it: checked, and with every default filled in.

A plan never changes, so any thread may read it.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from enum import Enum, auto
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from cuprum._core.state import Policy, Writes
from cuprum._core.timeouts import Limit

MARK_VARIABLE = "CUPRUM_RUNS"
"""Lists the ids of the runs that a process descends from, so that it can be found anywhere."""

Function: TypeAlias = Callable[[Iterator[bytes]], Generator[bytes, None, None]]


class Route(Enum):
    """What a descriptor of a child leads to. Each says what a connection's ``number`` means."""

    DEVNULL = auto()
    INHERIT = auto()
    """Our own standard stream of that number."""
    DESCRIPTOR = auto()
    """That descriptor of the caller's."""
    FILE = auto()
    """That entry of ``Plan.files``."""
    FROM_PIPE = auto()
    """The read end of that pipe: 0 is the run's input, and ``n + 1`` the output of stage ``n``."""
    TO_PIPE = auto()
    """The write end of that pipe."""
    OUTPUT = auto()
    """The write end of that entry of ``Plan.outputs``."""
    PTY = auto()
    """The run's pseudo-terminal, which we read as the first entry of ``Plan.outputs``."""


class Connection(NamedTuple):
    """One entry of a stage's table of descriptors."""

    route: Route
    number: int = 0


class FilePlan(NamedTuple):
    """A file that the launch opens."""

    stream: str
    """The option that named it. Only ``"stdin"`` is read."""
    path: str
    append: bool = False
    atomic: bool = False
    relayed: bool = False
    """Whether the caller's side writes it, with what it reads from a pipe."""


class OutputPlan(NamedTuple):
    """A pipe that we read."""

    stream: str
    """``"stdout"`` or ``"stderr"``."""
    stage: int
    captured: bool
    writers: tuple[object, ...] = ()
    """The objects, descriptors and FilePlans to which the caller's side passes on what we read."""


class PtyPlan(NamedTuple):
    """The size and the modes of a run's pseudo-terminal."""

    rows: int
    columns: int
    echo: bool
    raw: bool


class StagePlan(NamedTuple):
    """One process to spawn, or one function to run."""

    argv: tuple[str, ...]
    shown: tuple[str, ...]
    """``argv`` with its secrets masked."""
    cwd: str | None
    env: Mapping[str, str]
    """The whole environment, our mark included."""
    shell: bool
    descriptors: Mapping[int, Connection]
    """0, 1 and 2 come first. ``Popen`` cannot renumber any other, so an entry above 2 reaches the
    child under the number that it has in our process, whatever its key."""
    popen: Mapping[str, Any] = MappingProxyType({})
    """More arguments for ``Popen``, such as ``user``. They win over those that we would give."""
    files: Mapping[int, tuple[str | bytes | int, ...]] = MappingProxyType({})
    """The parts of each argument that is to hold a path, by its place in ``argv``. Text stands for
    itself, bytes for a file that holds them, and a number for that pipe."""
    paths: tuple[str, ...] = ()
    """The arguments that are known to name a file."""
    given_cwd: str | None = None
    """``cwd`` as it was given, before it was joined to the directories of its run and scopes."""
    function: Function | None = None
    """What to run in a thread, in place of a process."""
    standard: bool = False
    """Whether it is a call of ``cuprum.subprocess``. ``Popen`` then finds the program, and its
    errors stay as they are."""


class Allowed(NamedTuple):
    """The programs that one scope lets start."""

    programs: tuple[str, ...]
    env: Mapping[str, str]
    """The environment in which they are looked up."""


class Plan(NamedTuple):
    """One run."""

    run_id: str
    stages: tuple[StagePlan, ...]
    policy: Policy
    secrets: set[str]
    """It grows as secrets are sent as input, so take a copy of it."""
    files: tuple[FilePlan, ...] = ()
    umasks: tuple[int | None, ...] = ()
    """For each file, that of the stage which writes it."""
    is_retry: bool = False
    """Whether an earlier attempt has written to its files."""
    outputs: tuple[OutputPlan, ...] = ()
    allowed: tuple[Allowed, ...] = ()
    max_output: int | None = None
    keep: tuple[int, int] | None = None
    keeps_unread: bool = False
    """Whether ``keep`` is our own default, and so gives way to output that nobody has read."""
    terminal: bool = False
    pty: PtyPlan | None = None
    spare: tuple[str, ...] = ()
    label: str | None = None
    outer_run: str | None = None
    """The id of a run that takes over the jobs which outlive this one. They may go on writing to
    its pipes, unheard."""
    names_stop_signal: bool = False
    observed: bool = False
    budget: Callable[[], Limit | None] | None = None
    codec: tuple[str, str] = ("utf-8", "replace")
    """The encoding and the error handler."""

    @property
    def processes(self) -> list[int]:
        """The stages that are processes. A tree numbers its children as they come here."""
        return [index for index, stage in enumerate(self.stages) if stage.function is None]

    @property
    def is_merged(self) -> bool:
        """Whether the run's stderr goes with its stdout."""
        last = self.stages[self.policy.last].descriptors
        return last[1] == last[2]

    def writes_through(self, connection: Connection) -> Writes:
        """What a process writes through it, other than a pipe."""
        route, number = connection
        if route is Route.FILE and self.files[number].atomic:
            return Writes.ATOMIC_FILE
        direct = route in (Route.FILE, Route.DESCRIPTOR, Route.INHERIT)
        return Writes.OUTPUT if direct else Writes.NOTHING

    def direct_writes(self, stage: StagePlan) -> Writes:
        return max(self.writes_through(stage.descriptors[number]) for number in (1, 2))
