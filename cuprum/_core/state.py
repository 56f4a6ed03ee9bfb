"""The frozen state of one run. Every enum of phases lists them in the order they are passed."""

from enum import Enum, auto
from typing import NamedTuple

from cuprum._core.deadlines import Deadline, TimeoutPayload
from cuprum._core.idle import IdleWatch
from cuprum._core.limits import Excess, ResourceLimits


class Outcome(Enum):
    """How a run ended. Every run has exactly one outcome: its first cause."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    OUTPUT_LIMIT = "output_limit"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    SPAWN_FAILED = "spawn_failed"
    SKIPPED = "skipped"
    RESOURCE_LIMIT = "resource_limit"


class RunPhase(Enum):
    """Where a run is. The reducer's own docstring says what each phase means."""

    NEW = auto()
    RUNNING = auto()
    DRAINING = auto()
    STOPPING = auto()
    KILLING = auto()
    FINISHED = auto()


class StagePhase(Enum):
    """Where a stage is. The last three are final: reaped, given up on, or never spawned."""

    PENDING = auto()
    RUNNING = auto()
    TERMINATING = auto()
    KILLING = auto()
    EXITED = auto()
    ABANDONED = auto()
    NOT_STARTED = auto()


class PipePhase(Enum):
    """Where our end of a pipe is. ``CUT`` is closed before the pipe's own end."""

    UNOPENED = auto()
    OPEN = auto()
    CLOSING = auto()
    CLOSED = auto()
    CUT = auto()


class TreePhase(Enum):
    """Where the strays are: not yet told to stop, told, confirmed gone, or given up on."""

    UNTOUCHED = auto()
    TERMINATING = auto()
    GONE = auto()
    ABANDONED = auto()


class CleanupScope(Enum):
    """Which descendants have to go. The values are those of the ``leftovers`` option."""

    NOTHING = "keep"
    HOLDERS = "holders"
    """The default, which has no spelling: background jobs, but only if one holds the output."""
    GROUPS = "group"
    EVERYTHING = "all"


class StopReason(Enum):
    """Why a run that had done nothing wrong was stopped. ``cuts.py`` says which are errors."""

    STOP_CALLED = auto()
    EXCEPTION = auto()
    """An exception left the run's block."""
    END_OF_BLOCK = auto()
    """The block ended, and the process had no task to finish. A server is the usual case."""
    OUT_OF_GRACE = auto()
    """The block ended, and the process did not finish with its input within ``grace``."""
    INPUT_ABANDONED = auto()
    """Whatever was writing its input failed half way."""


DIRECT_OUTPUT = -1
"""Stands where the index of an output pipe would, for a file that a stage writes by itself."""


class RemoteTree(Enum):
    """What is known of a remote stage's processes once it has ended."""

    GONE = auto()
    LEFT = auto()
    """Some may remain, which ``leftovers`` allows after a run that ends by itself."""
    UNCONFIRMED = auto()


class RemoteEnd(NamedTuple):
    """How a stage that ran somewhere else has ended, beside its status."""

    tree: RemoteTree = RemoteTree.GONE
    lost: bool = False
    """The connection failed, so there is no status."""
    refused: bool = False
    """The remote side could not start the program."""
    cut: frozenset[int] = frozenset()
    """The outputs that we stopped reading before their end."""
    stopped_a_job: bool = False
    """Whether a background job was stopped because it held one of those open."""


class Policy(NamedTuple):
    """What is fixed for the life of a run."""

    ok_codes: tuple[tuple[int, ...], ...]
    """One entry per stage."""
    outputs: int
    """How many pipes we read."""
    fed: bool
    """Whether we write to the first stage."""
    fail_fast: bool
    grace: int | None
    drain: int | None
    stop_signal: int
    leftovers: CleanupScope
    stages_only: bool = False
    """Whether a termination is for the stage's own process, and not for what it has started."""
    atomic_outputs: tuple[int, ...] = ()
    """The pipes whose output goes on to an atomic file."""
    substituted: int = 0
    """How many stages, after those of the main pipeline, only supply a file to another."""
    functions: tuple[int, ...] = ()
    """The stages that are Python functions, and no processes."""
    waits_for_pipes: bool = False
    """Whether its one stage is at work until its pipes have ended too, as under ``subprocess``."""
    limits: ResourceLimits | None = None
    remote: tuple[int, ...] = ()
    """The stages that run somewhere else. Like functions, they have no pid and no local tree."""
    chose_leftovers: bool = True
    """Whether the caller gave ``leftovers``, and so has said what is to become of jobs."""
    has_attempts_left: bool = False
    """Whether ``retry`` may start the command again if this run fails."""

    @property
    def last(self) -> int:
        """The main pipeline's last stage, whose output is the run's. Every other writes a pipe."""
        return len(self.ok_codes) - self.substituted - 1

    def fails_fast(self, stage: int) -> bool:
        """Whether its failure ends the others, before its reader can see the end of its output.

        A remote stage may be anywhere downstream, since those in between would pass a false end on.
        """
        if self.fail_fast or stage > self.last or stage in self.functions:
            return True
        return any(stage < each <= self.last for each in self.remote)

    def holds_pipe(self, pipe: int) -> bool:
        """Pipe 0 is the run's input, and pipe ``n + 1`` is the one that stage ``n`` writes."""
        return pipe - 1 != self.last if pipe else self.fed


class Stage(NamedTuple):
    """One process or function that we start, and what we have done to it. A function's pid is 0."""

    phase: StagePhase = StagePhase.PENDING
    pid: int | None = None
    returncode: int | None = None
    terminated: bool = False
    killed: bool = False
    remote: RemoteEnd | None = None

    @property
    def program_was_killed(self) -> bool:
        """A remote stage outlasts its program while a job runs on or a reader holds its output up.
        A kill at that time has not reached the program, whose status is then not that of
        SIGKILL."""
        return self.killed and (self.remote is None or self.returncode == 128 + 9)


class Tree(NamedTuple):
    """The strays: processes of the run other than its stages, known only by searching."""

    phase: TreePhase = TreePhase.UNTOUCHED
    scope: CleanupScope = CleanupScope.NOTHING
    search_at: int | None = None
    search_gap: int = 0
    searching: bool = False
    searched: bool = False
    """Whether the latest search got an answer, so that ``strays`` can be believed."""
    unidentified: bool = False
    """Whether the latest answer left out an orphan that may be ours."""
    strays: tuple[int, ...] = ()
    """The pids that the latest search found."""
    terminated: tuple[int, ...] = ()
    killed: frozenset[int] = frozenset()
    may_hold_pipes: bool = False
    """Whether a job may have an output pipe open, going by the latest search. If no job has, then
    whatever keeps a pipe from ending is a daemon."""
    stopped_a_holder: bool = False
    """Whether we stopped a job that held the run's output, after the stages had ended."""


class State(NamedTuple):
    """All that the reducer knows of a run."""

    policy: Policy
    phase: RunPhase
    stages: tuple[Stage, ...]
    outputs: tuple[PipePhase, ...]
    write_ends: tuple[PipePhase, ...]
    """Our own write end of each pipe into a stage. While we hold it, that input cannot end."""
    signal: int
    """What a termination sends."""
    timeout: Deadline | None
    idle: IdleWatch | None
    budget: Deadline | None = None
    tree: Tree = Tree()
    phase_ends: int | None = None
    """When the present ``drain`` or ``grace`` runs out."""
    stop_at: int | None = None
    """When a run that is winding down is stopped, if it has not ended by then."""
    stop_reason: StopReason | None = None
    """Why it was stopped, or will be at ``stop_at``."""
    cause: Outcome | None = None
    failed_stage: int | None = None
    fired: Deadline | None = None
    """The time limit that ran out, if that is the cause."""
    exceeded: Excess | None = None
    payload: TimeoutPayload | None = None
    exited_at: int | None = None
    """When the last stage ended, or was given up on."""
    lost_a_spawn: bool = False
    """A process may have started whose pid we never learnt."""
    execs_by: int | None = None
    """When that process should have got to its ``exec``. No search could recognise it sooner."""
    overran: bool = False
    """The work ended by itself, but only after the deadline."""
    cancelled: bool = False
    waiter_left: bool = False

    @property
    def cut_off_a_job(self) -> bool:
        """Whether we cut off a local background job that held the output.

        A job whose pipe we have closed may die of that before any search can see it again. So a
        pipe that was cut is put down to a job, unless the latest search had ruled that out.
        """
        tree = self.tree
        return tree.stopped_a_holder or (tree.may_hold_pipes and PipePhase.CUT in self.outputs)


def initial(
    policy: Policy,
    timeout: Deadline | None,
    idle: IdleWatch | None = None,
    budget: Deadline | None = None,
) -> State:
    count = len(policy.ok_codes)
    return State(
        policy,
        RunPhase.NEW,
        stages=(Stage(),) * count,
        outputs=(PipePhase.UNOPENED,) * policy.outputs,
        write_ends=(PipePhase.UNOPENED,) * (count + bool(policy.substituted)),
        signal=policy.stop_signal,
        timeout=timeout,
        idle=idle,
        budget=budget,
    )
