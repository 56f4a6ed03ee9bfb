"""A run as the engine is asked for it: checked, and with every default filled in.

A plan is plain data. It holds none of the caller's objects and never changes, so any thread may
read it, and it could be handed to another process.
"""

import os
from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from cuprum._core.state import Policy

MARK_VARIABLE = "CUPRUM_RUNS"
"""Lists the ids of the runs that a process descends from, so that it can be found anywhere."""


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

    @property
    def is_run_output(self) -> bool:
        """For a stage's stdout or stderr: False if it is discarded, or feeds another stage."""
        return self.route not in (Route.DEVNULL, Route.TO_PIPE)


class FilePlan(NamedTuple):
    """A file that the launch opens."""

    stream: str
    """The option that named it. Only ``"stdin"`` is read."""
    path: str
    append: bool = False
    atomic: bool = False
    relayed: bool = False
    """Whether the caller's side writes it, with what it reads from a pipe."""
    umask: int | None = None
    """That of the stage which writes it, in case we have to create it."""


class OutputPlan(NamedTuple):
    """A pipe that we read."""

    stream: str
    """``"stdout"`` or ``"stderr"``."""
    stage: int
    captured: bool
    is_readable: bool = True
    """Whether ``on_line`` and a live process's readers get it. They do not if the caller sent it
    straight to a file, and it passes through us only so that we can keep that file whole."""


class PtyPlan(NamedTuple):
    """The size and the modes of a run's pseudo-terminal."""

    rows: int
    columns: int
    echo: bool
    raw: bool


class Environment(NamedTuple):
    """A child's variables, as changes to ours. Most runs add only the mark."""

    inherits: bool
    changes: Mapping[str, str | None]
    """None removes a variable."""

    def get(self, name: str, default: str) -> str:
        value = self.changes.get(name, os.environ.get(name) if self.inherits else None)
        return default if value is None else value

    def as_dict(self) -> dict[str, str]:
        variables = {**(os.environ if self.inherits else {}), **self.changes}
        return {name: value for name, value in variables.items() if value is not None}


FileArgumentPlan: TypeAlias = tuple[str | bytes | int, ...]
"""The parts of an argument that is to hold paths. Text stands for itself, bytes for a file that
holds them, and a number for that pipe."""


class RemotePlan(NamedTuple):
    """How to reach a stage that runs somewhere else."""

    prefix: tuple[str, ...]
    has_login_shell: bool
    umask: int | None
    given: bytes | None = None
    """For a session's script. The program can read this from ``REMOTE_GIVEN``, and what it writes
    to ``REMOTE_SAVED`` comes back to us."""


REMOTE_GIVEN, REMOTE_SAVED = 7, 8


def remote_mark(run_id: str, stage: int) -> str:
    """What the processes of a remote stage carry. No such mark is a part of another."""
    return f"{run_id}-{stage}-remote"


class StagePlan(NamedTuple):
    """One process to spawn, or the place of one function. ``Policy.functions`` tells which."""

    argv: tuple[str, ...]
    shown: tuple[str, ...]
    """``argv`` with its secrets masked."""
    descriptors: Mapping[int, Connection]
    """0, 1 and 2 come first. ``Popen`` cannot renumber any other, so an entry above 2 reaches the
    child under the number that it has in our process, whatever its key."""
    cwd: str | None = None
    env: Environment = Environment(False, {})
    shell: bool = False
    popen: Mapping[str, Any] = {}
    """More arguments for ``Popen``, such as ``user``. They win over those that we would give."""
    standard: bool = False
    """Whether it is a call of ``cuprum.subprocess``. ``Popen`` then finds the program, and its
    errors stay as they are."""
    files: Mapping[int, FileArgumentPlan] = {}
    """By their places in ``argv``, the arguments that ``as_file`` made."""
    paths: tuple[str, ...] = ()
    """The other arguments that are known to name a file."""
    given_cwd: str | None = None
    """``cwd`` as it was given, before it was joined to the directories of its run and scopes."""
    via: object = None
    """The ``Via`` that says where it runs. ``argv``, ``cwd`` and ``env`` then apply there."""
    remote: RemotePlan | None = None
    pipefail: bool = False
    """Whether it is a script that runs with ``pipefail``. ``shown`` has the user's own text."""


class Allowed(NamedTuple):
    """The programs that one scope lets start."""

    programs: tuple[str, ...]
    env: Environment
    """The environment in which they are looked up."""


class Plan(NamedTuple):
    """One run."""

    run_id: str
    stages: tuple[StagePlan, ...]
    policy: Policy
    files: tuple[FilePlan, ...] = ()
    outputs: tuple[OutputPlan, ...] = ()
    allowed: tuple[Allowed, ...] = ()
    max_output: int | None = None
    keep: tuple[int, int] | None = None
    """How many bytes of the start and of the end of each stream to capture. None is all."""
    terminal: bool = False
    pty: PtyPlan | None = None
    spare: tuple[str, ...] = ()
    outer_run: str | None = None
    """The id of a run that takes over the jobs which outlive this one. They may go on writing to
    its pipes, unheard."""
    has_budget: bool = False
    """Whether a budget is around it, even one that is paused."""
    observed: bool = False
    """Whether anyone wants to hear of each spawn, signal and exit."""
    notifies_start: bool = False
    """Whether the caller waits for the stages to start, and not only for the end."""
    logged: bool = False
    """Whether the caller's side stores the captured output in logs. ``max_output`` applies as
    ever, but we hold only the end of each stream, for an error to quote."""
    earlier_marks: tuple[str, ...] = ()
    """The marks of remote stages of failed attempts, of which something may still be running."""
    lost_a_connection: bool = False
    """Whether the connection of such a stage was lost, so that it may be stopping by itself."""
    input_file: os.stat_result | None = None
    """The file behind ``input``, if that is an open file. No output may overwrite it."""

    @property
    def processes(self) -> list[int]:
        """The stages that are local processes. A tree numbers its children as they come here."""
        others = self.policy.functions + self.policy.remote
        return [index for index in range(len(self.stages)) if index not in others]

    @property
    def is_merged(self) -> bool:
        """Whether the run's stderr goes with its stdout."""
        last = self.stages[self.policy.last].descriptors
        return last[1] == last[2]
