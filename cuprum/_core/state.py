"""The state of one run, as immutable values. ``reducer.py`` makes a new state for each event.

The ``Policy`` is the part that never changes. The run, each stage, each pipe and the strays all
have a *phase*, which only moves forward through the order in which its enum lists the members.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from cuprum._core.deadlines import Deadline, TimeoutPayload
from cuprum._core.idle import IdleWatch
from cuprum._core.limits import Excess, ResourceLimits


class Outcome(Enum):
    """How a run ended. If several things happened to a run, the first decides its outcome."""

    SUCCEEDED = "succeeded"
    """The run finished, and no stage failed."""
    FAILED = "failed"
    """A stage failed, or the run had another error, such as output that could not be written."""
    TIMED_OUT = "timed_out"
    """The ``timeout``, the ``idle_timeout`` or a budget ran out."""
    OUTPUT_LIMIT = "output_limit"
    """There was more output than ``max_output`` allows."""
    CANCELLED = "cancelled"
    """The call was cancelled or interrupted, as by Ctrl-C."""
    STOPPED = "stopped"
    """Your program stopped the run, as by calling ``stop`` or by leaving a ``start`` block."""
    SPAWN_FAILED = "spawn_failed"
    """A stage could not be started."""
    SKIPPED = "skipped"
    """The command was not started, as in a dry run, or in a batch that ended early."""
    RESOURCE_LIMIT = "resource_limit"
    """The run went over one of its ``limits``."""


class RunPhase(Enum):
    """How far a run has got. The docstring of ``reducer.py`` says what each phase means."""

    NEW = auto()
    RUNNING = auto()
    DRAINING = auto()
    STOPPING = auto()
    KILLING = auto()
    FINISHED = auto()


class StagePhase(Enum):
    """How far a stage has got. The last three phases are final."""

    PENDING = auto()
    """The launch has not yet reported whether the stage started."""
    RUNNING = auto()
    TERMINATING = auto()
    KILLING = auto()
    EXITED = auto()
    """The stage has been reaped, so its pid must not be signalled again."""
    ABANDONED = auto()
    """We gave up waiting for the stage, because it survived the kill or its spawn never
    returned."""
    NOT_STARTED = auto()
    """The stage's spawn failed, or the run ended before the stage's turn came."""


class PipePhase(Enum):
    """The state of our own end of a pipe."""

    UNOPENED = auto()
    OPEN = auto()
    CLOSING = auto()
    """We have asked for one last read of this output pipe, and are waiting for the answer."""
    CLOSED = auto()
    CUT = auto()
    """We closed this output pipe before its end of file, so some output may be missing."""


class TreePhase(Enum):
    """How far the clean-up of a run's strays has got."""

    UNTOUCHED = auto()
    """The strays have not been sent the stop signal."""
    TERMINATING = auto()
    GONE = auto()
    """No stray is left that the run has to wait for."""
    ABANDONED = auto()
    """We gave up waiting for the strays. Any new stray that a search finds is still killed."""


class CleanupScope(StrEnum):
    """Which strays have to be stopped. The values are those of the ``leftovers`` option.

    As strings they hash quickly, and so does a ``Policy``, which is the key of several caches.
    """

    NOTHING = "keep"
    HOLDERS = "holders"
    """Background jobs, but only if one of them holds the run's output open. This is the default,
    and users get it by leaving ``leftovers`` out."""
    GROUPS = "group"
    """Background jobs, but not daemons."""
    EVERYTHING = "all"


class StopReason(Enum):
    """Why a run that had done nothing wrong was stopped. ``cuts.py`` says which are errors."""

    STOP_CALLED = auto()
    EXCEPTION = auto()
    """An exception was raised out of the run's ``with`` block."""
    END_OF_BLOCK = auto()
    """The block ended, and the process had no task to finish. A server is the usual case."""
    OUT_OF_GRACE = auto()
    """The block ended, and the process did not finish with its input within ``grace``."""
    INPUT_ABANDONED = auto()
    """Whatever was writing its input failed half way."""


DIRECT_OUTPUT = -1
"""Used in place of the index of an output pipe, when the run's output goes straight to a file or a
descriptor and so passes through no pipe of ours."""


class RemoteTree(Enum):
    """What is known of a remote stage's processes once the stage has ended."""

    GONE = auto()
    LEFT = auto()
    """Some processes may remain, which ``leftovers`` allows after a run that ends by itself."""
    UNCONFIRMED = auto()
    """The remote machine never confirmed that the processes which had to go are gone."""


class RemoteEnd(NamedTuple):
    """What is known of how a remote stage ended, apart from its exit code."""

    tree: RemoteTree = RemoteTree.GONE
    lost: bool = False
    """True if the connection failed, in which case there is no exit code."""
    refused: bool = False
    """True if the remote machine could not start the program."""
    cut: frozenset[int] = frozenset()
    """The indexes of the run's outputs that we stopped reading before their end."""
    stopped_a_job: bool = False
    """True if a background job was stopped because it held one of those outputs open."""


class Policy(NamedTuple):
    """The facts and options that the reducer needs, which are fixed for the life of a run.

    Stages are known by their index in one flat list. The main pipeline comes first. After it come
    the *substituted* stages, whose output another stage reads as a file (see ``as_file``).
    """

    ok_codes: tuple[tuple[int, ...], ...]
    """For each stage, the exit codes that count as success. Its length is the number of stages."""
    outputs: int
    """How many output pipes we read."""
    fed: bool
    """True if we write the first stage's input, through a pipe or a terminal."""
    fail_fast: bool
    grace: int | None
    drain: int | None
    stop_signal: int
    leftovers: CleanupScope
    stages_only: bool = False
    """True if the stop signal goes only to each stage's own process, and not to the processes that
    the stage has started. Users ask for this with ``stop_target="stages"``."""
    atomic_outputs: tuple[int, ...] = ()
    """The indexes of the output pipes whose data we write to an atomic file."""
    substituted: int = 0
    """How many substituted stages follow those of the main pipeline."""
    functions: tuple[int, ...] = ()
    """The indexes of the stages that are Python functions rather than processes."""
    waits_for_pipes: bool = False
    """True for a call of ``cuprum.subprocess``. As in the standard module, its single stage counts
    as running until its pipes have ended too, even if the process has exited."""
    limits: ResourceLimits | None = None
    remote: tuple[int, ...] = ()
    """The indexes of the remote stages. Like functions, they have pid 0 and no local tree."""
    chose_leftovers: bool = True
    """True if the caller passed ``leftovers``. The caller has then said what should happen to
    background jobs, so stopping one is not reported as an error (see ``cuts.py``)."""
    has_attempts_left: bool = False
    """Whether ``retry`` may start the command again if this run fails."""

    @property
    def last(self) -> int:
        """The index of the main pipeline's last stage.

        That stage's output is the run's output. Every other stage writes to a pipe that some other
        stage reads.
        """
        return len(self.ok_codes) - self.substituted - 1

    @property
    def processes(self) -> list[int]:
        """The indexes of the stages that are local processes.

        A ``ProcessTree`` knows only of these, so its child ``n`` is stage ``processes[n]``.
        """
        others = self.functions + self.remote
        return [index for index in range(len(self.ok_codes)) if index not in others]

    def fails_fast(self, stage: int) -> bool:
        """Whether a failure of ``stage`` stops the other stages before its reader sees end of file.

        ``fail_fast=False`` turns this off, but not for a substituted stage, for a function, or for
        a stage that has a remote stage after it. The remote stage need not be the very next one,
        since the stages in between would pass the premature end of file on.
        """
        if self.fail_fast or stage > self.last or stage in self.functions:
            return True
        return any(stage < each <= self.last for each in self.remote)

    def holds_pipe(self, pipe: int) -> bool:
        """Whether we keep a write end of this pipe open ourselves.

        Pipe 0 is the run's input, and pipe ``n + 1`` is the one that stage ``n`` writes. The main
        pipeline's last stage has no such pipe, since it writes the run's output.
        """
        return pipe - 1 != self.last if pipe else self.fed


class Stage(NamedTuple):
    """One stage of a run, and what we have done to it."""

    phase: StagePhase = StagePhase.PENDING
    pid: int | None = None
    """None until the stage has started. It is 0 for a function and for a remote stage."""
    returncode: int | None = None
    terminated: bool = False
    """True if we have told the stage to stop. Unlike ``phase``, this and ``killed`` still show what
    we did after the stage has exited."""
    killed: bool = False
    remote: RemoteEnd | None = None
    reader_left: bool = False
    """True if the next stage had stopped reading by the time that this one exited."""

    @property
    def program_was_killed(self) -> bool:
        """Whether our kill reached the stage's program.

        For a local stage this is the same as ``killed``. A remote stage can outlast its program,
        while a background job runs on or a slow reader holds up its output. A kill at that time
        does not reach the program. We can tell, because the remote shell then reports some other
        status than 128 + 9, which stands for SIGKILL.
        """
        return self.killed and (self.remote is None or self.returncode == 128 + 9)


class Tree(NamedTuple):
    """What we know of a run's strays, and have done to them. Only a search can find them."""

    phase: TreePhase = TreePhase.UNTOUCHED
    scope: CleanupScope = CleanupScope.NOTHING
    """Which strays a search is to look for. While the run is RUNNING there are no searches, and
    ``GROUPS`` only records that some stage has exited and left members in its process group."""
    search_at: int | None = None
    """When the next search is due, or None if none is planned."""
    search_gap: int = 0
    """The pause between searches. It doubles with each search, up to a limit."""
    searching: bool = False
    """True while we wait for the answer to a search. Only one is under way at a time."""
    searched: bool = False
    """Whether the latest search got an answer, so that ``strays`` can be believed."""
    unidentified: bool = False
    """True if the latest search met an orphan and could not tell whether it is ours."""
    strays: tuple[int, ...] = ()
    """The pids that the latest search found."""
    terminated: tuple[int, ...] = ()
    """The pids of the strays to which we have sent a stop signal of their own."""
    killed: frozenset[int] = frozenset()
    """The pids of the strays that we have killed, so that none is killed twice."""
    may_hold_pipes: bool = False
    """True if, going by the latest search, a background job may have an output pipe open. If it is
    false and a pipe still does not end, then a daemon must be holding that pipe."""
    stopped_a_holder: bool = False
    """Whether we stopped a job that held the run's output, after the stages had ended."""


class State(NamedTuple):
    """All that the reducer knows of a run."""

    policy: Policy
    phase: RunPhase
    stages: tuple[Stage, ...]
    outputs: tuple[PipePhase, ...]
    """The state of each output pipe that we read."""
    write_ends: tuple[PipePhase, ...]
    """The state of our own write end of each pipe that a stage reads, numbered as in
    ``Policy.holds_pipe``. While we hold that end open, the reading stage cannot see end of file."""
    signal: int
    """The stop signal. It starts as the policy's, and a cancellation may replace it."""
    timeout: Deadline | None
    idle: IdleWatch | None
    budget: Deadline | None = None
    """The deadline of the enclosing budget. It is None if there is no budget, or while it is
    paused."""
    tree: Tree = Tree()
    phase_ends: int | None = None
    """When the present ``drain`` or ``grace`` runs out."""
    stop_at: int | None = None
    """After a ``WindDown``, the time at which the run is stopped if it has not ended by itself."""
    stop_reason: StopReason | None = None
    """Why the run was stopped, or why it will be stopped at ``stop_at``."""
    cause: Outcome | None = None
    """The first thing that went wrong or ended the run early, or None if nothing has."""
    failed_stage: int | None = None
    """The index of the stage whose failure is the ``cause``, if a stage's failure is."""
    fired: Deadline | None = None
    """The time limit that ran out, if that is the cause."""
    exceeded: Excess | None = None
    """The resource limit that was exceeded, if that is the cause."""
    payload: TimeoutPayload | None = None
    """The details for the error, if the cause is a timeout."""
    exited_at: int | None = None
    """When the last stage ended, or was given up on."""
    lost_a_spawn: bool = False
    """True if an exception interrupted a spawn, so that a process may exist whose pid we never
    learnt."""
    execs_by: int | None = None
    """When that lost process should have reached its ``exec``. It does not show the run's mark
    before then, so an earlier search could not recognise it."""
    overran: bool = False
    """True if the stages ended or failed by themselves, but we saw that only after the deadline."""
    cancelled: bool = False
    """True after the first cancellation, so that a second one can skip the rest of the grace."""
    waiter_left: bool = False
    """True if the caller stopped waiting before the run had finished. If the run then ends by
    itself, its result is marked as ``late``."""

    @property
    def cut_off_a_job(self) -> bool:
        """Whether we cut off a local background job that held the run's output open.

        Once we have closed its pipe, a job may die of SIGPIPE before any search can see it again.
        So we blame a job for any pipe that was cut, unless the latest search had ruled that out.
        """
        tree = self.tree
        return tree.stopped_a_holder or (tree.may_hold_pipes and PipePhase.CUT in self.outputs)


def initial(
    policy: Policy,
    timeout: Deadline | None,
    idle: IdleWatch | None = None,
    budget: Deadline | None = None,
) -> State:
    """Return the state of a run that has not begun."""
    # There is one entry of ``write_ends`` for the run's input and one for each stage's pipe. The
    # final entry is needed only if the final stage is a substituted one.
    count = len(policy.ok_codes)
    stages, outputs = (Stage(),) * count, (PipePhase.UNOPENED,) * policy.outputs
    write_ends = (PipePhase.UNOPENED,) * (count + bool(policy.substituted))
    limits = timeout, idle, budget
    return State(policy, RunPhase.NEW, stages, outputs, write_ends, policy.stop_signal, *limits)
