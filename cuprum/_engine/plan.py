"""The description of a run that the engine is given: checked, with every default filled in.

A plan is plain data. It holds none of the caller's objects and never changes, so any thread may
read it, and it could be handed to another process.

A *stage* is one command of a pipeline. A run's *mark* is its id, which we put in the environment of
its stages. Their descendants inherit the mark, so a search can recognize them even after they have
lost their parent and left their session.
"""

import os
from collections.abc import Mapping
from enum import IntEnum, auto
from typing import Any, NamedTuple, TypeAlias

from cuprum._core.state import Policy
from cuprum._host.environment import getenv

MARK_VARIABLE = "CUPRUM_RUNS"
"""The environment variable that lists the marks of all the runs that a process descends from."""


class Route(IntEnum):
    """What a descriptor of a child leads to. The route decides what ``Connection.number`` means."""

    DEVNULL = auto()
    INHERIT = auto()
    """This program's own standard stream: ``number`` is 0, 1 or 2."""
    DESCRIPTOR = auto()
    """A descriptor that the caller gave us: ``number`` is that descriptor."""
    FILE = auto()
    """A file that we open: ``number`` is its index in ``Plan.files``."""
    FROM_PIPE = auto()
    """The read end of pipe ``number``. Pipe 0 is the run's input, and pipe ``n + 1`` is the output
    of stage ``n``."""
    SHORT_INPUT = auto()
    """The read end of a pipe that already holds ``Plan.short_input``."""
    TO_PIPE = auto()
    """The write end of pipe ``number``."""
    OUTPUT = auto()
    """The write end of a pipe that we read: ``number`` is its index in ``Plan.outputs``."""
    PTY = auto()
    """The run's pseudo-terminal, which we read as the first entry of ``Plan.outputs``."""


class Connection(NamedTuple):
    """What one descriptor of a stage is connected to."""

    route: Route
    number: int = 0

    @property
    def is_run_output(self) -> bool:
        """Whether a stage's stdout or stderr is output of the run as a whole.

        It is not if it is discarded, or if it feeds another stage.
        """
        return self.route not in (Route.DEVNULL, Route.TO_PIPE)


NULL_DEVICE = Connection(Route.DEVNULL)


class FilePlan(NamedTuple):
    """A file that the launch opens."""

    stream: str
    """The option that named the file. We read it if that is ``"stdin"``, and otherwise write it."""
    path: str
    append: bool = False
    atomic: bool = False
    relayed: bool = False
    """True if the stage writes to a pipe, and the caller's side copies from there to the file."""
    umask: int | None = None
    """The umask of the stage that writes the file, which applies if we have to create it."""


class OutputPlan(NamedTuple):
    """A pipe that we read."""

    stream: str
    """``"stdout"`` or ``"stderr"``."""
    stage: int
    captured: bool
    is_readable: bool = True
    """Whether ``on_line`` and the readers of a live process get this output. They do not if the
    user sent it to a file, and it passes through us only so that we can keep that file whole."""


class PtyPlan(NamedTuple):
    """The size and the modes of a run's pseudo-terminal."""

    rows: int
    columns: int
    echo: bool
    raw: bool


class Environment(NamedTuple):
    """A child's environment variables, as changes to ours. Most runs add only the mark."""

    inherits: bool
    """Whether the child starts from our variables. If not, it gets only ``changes``."""
    changes: Mapping[str, str | None]
    """The new value of each variable that is changed, or None if the variable is to be removed."""

    def get(self, name: str, default: str) -> str:
        value = self.changes.get(name, getenv(name) if self.inherits else None)
        return default if value is None else value

    def as_dict(self) -> dict[str, str]:
        variables = {**(os.environ if self.inherits else {}), **self.changes}
        return {name: value for name, value in variables.items() if value is not None}


FileArgumentPlan: TypeAlias = tuple[str | bytes | int, ...]
"""The parts of an argument that ``as_file`` made, which the launch joins. A ``str`` stays as it is.
``bytes`` become the path of a file that holds them. An ``int`` becomes the path of that pipe."""


class RemotePlan(NamedTuple):
    """How to reach a stage that runs through a ``Via``."""

    prefix: tuple[str, ...]
    """The client's whole argv, which starts a shell on the remote machine."""
    has_login_shell: bool
    """True if the client is ssh, whose proxy has to be killed with it."""
    umask: int | None
    given: bytes | None = None
    """The data that a shell session sends along with a script. The remote program can read it from
    descriptor ``REMOTE_GIVEN``. What the program writes to ``REMOTE_SAVED`` comes back to us."""


REMOTE_GIVEN, REMOTE_SAVED = 7, 8


def remote_mark(run_id: str, stage: int) -> str:
    """Return the mark that the processes of a remote stage carry.

    The remote side looks for a mark as a substring, so no such mark may contain another. The suffix
    keeps stage 1 from matching stage 10.
    """
    return f"{run_id}-{stage}-remote"


class StagePlan(NamedTuple):
    """One process to spawn, or a placeholder for a function. ``Policy.functions`` tells which."""

    argv: tuple[str, ...]
    shown: tuple[str, ...]
    """``argv`` with its secrets masked."""
    descriptors: Mapping[int, Connection]
    """What each descriptor of the child is connected to, with 0, 1 and 2 first. ``Popen`` can
    renumber only those three. So any other entry reaches the child under the number that it has in
    our process, whatever its key."""
    cwd: str | None = None
    env: Environment = Environment(False, {})
    shell: bool = False
    popen: Mapping[str, Any] = {}
    """More arguments for ``Popen``, such as ``user``. They win over those that we would give."""
    is_subprocess_call: bool = False
    """Whether it is a call of ``cuprum.subprocess``. ``Popen`` then finds the program, and its
    errors stay as they are."""
    files: Mapping[int, FileArgumentPlan] = {}
    """The arguments that ``as_file`` made, by their index in ``argv``."""
    paths: tuple[str, ...] = ()
    """The other arguments that are known to name a file. No output may overwrite one of these."""
    given_cwd: str | None = None
    """``cwd`` as it was given, before it was joined to the directories of its run and scopes."""
    via: object = None
    """The ``Via`` that says where the stage runs. ``argv``, ``cwd`` and ``env`` then apply
    there."""
    remote: RemotePlan | None = None
    pipefail: bool = False
    """Whether it is a script that runs with ``pipefail``. ``shown`` has the user's own text."""


class Allowed(NamedTuple):
    """The programs that one scope lets start."""

    programs: tuple[str, ...]
    env: Environment
    """The environment in which they are looked up."""


class Plan(NamedTuple):
    """Everything that the engine needs to know in order to carry out one run."""

    run_id: str
    stages: tuple[StagePlan, ...]
    policy: Policy
    files: tuple[FilePlan, ...] = ()
    outputs: tuple[OutputPlan, ...] = ()
    allowed: tuple[Allowed, ...] = ()
    max_output: int | None = None
    keep: tuple[int, int] | None = None
    """How many bytes to capture from the start and from the end of each stream. None keeps all."""
    terminal: bool = False
    """Whether the stages share our process group, so that they can use the user's terminal."""
    pty: PtyPlan | None = None
    spare: tuple[str, ...] = ()
    """The names of programs, such as shared daemons, that the clean-up leaves running."""
    outer_run: str | None = None
    """For a script of a shell session, the id of the session's clean-up run. That run takes over
    the background jobs that outlive this one. What they write to this run's pipes is then
    discarded."""
    has_budget: bool = False
    """Whether the run is inside a time budget, even one that is paused."""
    observed: bool = False
    """Whether anyone wants to hear of each spawn, signal and exit."""
    notifies_start: bool = False
    """Whether the caller waits for the stages to start, and not only for the end."""
    logged: bool = False
    """Whether the caller's side stores the captured output in log files. ``max_output`` still
    applies, but in memory we keep only the end of each stream, for an error to quote."""
    earlier_marks: tuple[str, ...] = ()
    """Under ``retry``, the marks of earlier attempts' remote stages that may still have
    processes."""
    lost_a_connection: bool = False
    """Whether such an earlier stage lost its connection, and so may be stopping by itself now."""
    short_input: bytes = b""
    """The whole of the run's input, if it fits into any pipe and so needs nobody to feed it."""
    input_file: os.stat_result | None = None
    """The file behind ``input``, if that is an open file. No output may overwrite it."""

    @property
    def is_merged(self) -> bool:
        """Whether the run's stderr goes with its stdout."""
        last = self.stages[self.policy.last].descriptors
        return last[1] == last[2]
