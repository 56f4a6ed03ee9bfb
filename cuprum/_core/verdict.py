"""Judges a finished run: what its result says, and whether a commit, an error or a retry follows.

The *verdict* is the set of facts from which a ``Result`` is built. To *commit* is to move a run's
atomic files into place, which happens only if the run has succeeded. A *cut* is something that we
ended early, as ``cuts.py`` explains.
"""

from collections.abc import Collection, Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from cuprum._core.cuts import cut_of_run, cut_off_a_job, cut_outputs
from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.events import Aborted, Cancelled
from cuprum._core.requests import Request
from cuprum._core.state import (
    CleanupScope,
    Outcome,
    RemoteTree,
    StagePhase,
    State,
    TreePhase,
)

_MOST_DOUBLINGS = 40
"""The wait between attempts stops doubling after this many, so that the number stays manageable."""


class Commit(Enum):
    """How far the commit of a run's atomic files has got."""

    NOT_TRIED = auto()
    UNFINISHED = auto()
    """The commit has begun, or the caller has given up on it. If a run ends in this state with no
    other error, an interruption kept its files from being put in place."""
    DONE = auto()


class Verdict(NamedTuple):
    """The judged facts of a run, from which its result is built."""

    outcome: Outcome
    returncode: int | None = None
    late: bool = False
    """True if the stages ended by themselves, but after the deadline or after the caller had
    stopped waiting."""
    truncated: bool = False
    survivors: tuple[int, ...] = ()
    """The pids of the processes that were still there when we gave up on killing them."""
    search_failed: bool = False
    """True if we could not make sure that the tree is gone, here or on a remote machine."""
    leftovers: tuple[int, ...] = ()
    """The pids of the strays that we stopped, if the main pipeline ended without a signal from
    us."""


def verdict(
    state: State,
    requests: Sequence[Request] = (),
    dropped: int = 0,
    commit: Commit = Commit.NOT_TRIED,
) -> Verdict:
    """Judge a finished run. ``dropped`` is how many bytes of its output were read and not kept.

    The caller's side can lag behind the processes: a sink may fail after they have all exited. So
    each of the ``requests`` counts here, even if it came too late for the reducer.
    """
    outcome = _outcome(state, requests, commit)
    none_terminated = not any(stage.terminated for stage in state.stages[: state.policy.last + 1])
    by_itself = none_terminated and outcome in (Outcome.SUCCEEDED, Outcome.FAILED)
    caller_left = state.waiter_left or any(isinstance(each, Cancelled) for each in requests)
    blamed = state.policy.last if state.failed_stage is None else state.failed_stage
    stopped = {*state.tree.terminated, *state.tree.killed} if none_terminated else ()
    return Verdict(
        outcome,
        state.stages[blamed].returncode,
        late=state.overran or (by_itself and caller_left),
        truncated=bool(dropped or cut_outputs(state) or cut_off_a_job(state)),
        survivors=_survivors(state),
        search_failed=_could_not_look(state) or bool(unconfirmed_stages(state)),
        leftovers=tuple(sorted(stopped)),
    )


def _survivors(state: State) -> tuple[int, ...]:
    unreaped = [s.pid for s in state.stages if s.phase is StagePhase.ABANDONED and s.pid]
    return (*unreaped, *state.tree.strays)


def _could_not_look(state: State) -> bool:
    """Whether a local stray may have escaped us, because a search failed or was inconclusive."""
    tree = state.tree
    return tree.unidentified or (tree.phase is TreePhase.ABANDONED and not tree.searched)


def unconfirmed_stages(state: State) -> list[int]:
    """Return the remote stages that may have left processes running which should have been stopped.

    A stage that ends by itself may leave daemons, and its connection is then closed. If the run is
    ended early after that, those daemons should go too, but we can no longer reach them.
    """
    must_all_go = state.tree.scope is CleanupScope.EVERYTHING
    fine = (RemoteTree.GONE,) if must_all_go else (RemoteTree.GONE, RemoteTree.LEFT)
    started = [index for index in state.policy.remote if state.stages[index].pid is not None]
    # If we gave up waiting for a stage, nothing is known of its end.
    return [n for n in started if (end := state.stages[n].remote) is None or end.tree not in fine]


def lost_stage(state: State) -> int | None:
    """Return the first remote stage that lost its connection or could not start, if any did.

    A stage that we had already told to stop does not count.
    """
    for index, stage in enumerate(state.stages):
        if (end := stage.remote) and (end.lost or end.refused) and not stage.terminated:
            return index
    return None


def _outcome(state: State, requests: Sequence[Request], commit: Commit) -> Outcome:
    if commit is Commit.DONE:  # The files are in place, whatever came meanwhile.
        return Outcome.SUCCEEDED
    if state.cause is not None:
        return state.cause
    for request in requests:
        if isinstance(request, Aborted):
            return request.cause
    if cut_of_run(state) is not None:
        return Outcome.FAILED
    return Outcome.CANCELLED if commit is Commit.UNFINISHED else Outcome.SUCCEEDED


def commits_files(judged: Verdict) -> bool:
    return judged.outcome is Outcome.SUCCEEDED


def raises(outcome: Outcome, state: State, check: bool) -> bool:
    """Whether a run with this outcome raises an error.

    ``check=False`` excuses a bad exit code, and nothing else. So it does not excuse a stage that is
    a function, a lost connection, or a failure for which no stage is to blame.
    """
    if outcome is Outcome.FAILED:
        has_no_code = state.failed_stage in (None, *state.policy.functions)
        return check or has_no_code or lost_stage(state) is not None
    if outcome is Outcome.STOPPED:
        return cut_of_run(state) is not None
    limits = (Outcome.TIMED_OUT, Outcome.OUTPUT_LIMIT, Outcome.RESOURCE_LIMIT)
    return outcome in (*limits, Outcome.SPAWN_FAILED)


class ErrorSource(IntEnum):
    """What a run's error is about. If several things have gone wrong, the first here wins.

    The user's own exception comes first, since whatever followed was our response to it. A cut
    comes last, since any failure is a better explanation of why the work is incomplete.
    """

    USER_CODE = auto()
    """A sink, a callback or an iterable raised, or we could not write to the user's file."""
    SIGNAL_HANDLER = auto()
    """The launch was interrupted by an exception that no system call raised, as from a signal
    handler."""
    SUPERVISOR_CRASH = auto()
    PROGRAM_SIGNAL = auto()
    """The user's program received a signal to stop, inside ``handle_signals``."""
    TIMEOUT = auto()
    RESOURCE_LIMIT = auto()
    SPAWN = auto()
    OUTPUT_LIMIT = auto()
    CONNECTION = auto()
    FUNCTION = auto()
    EXIT_CODE = auto()
    SYSTEM_CALL = auto()
    """A system call failed on the supervisor's thread."""
    CUT = auto()


def error_source(
    state: State, outcome: Outcome, check: bool, outside: Collection[ErrorSource]
) -> ErrorSource | None:
    """Decide which error the caller is to get, if any.

    Some errors are not recorded in the reducer's state: the first four members of ``ErrorSource``,
    and ``SYSTEM_CALL``. ``outside`` lists those of them that have happened.
    """
    always = {ErrorSource.USER_CODE, ErrorSource.SIGNAL_HANDLER, ErrorSource.SUPERVISOR_CRASH}
    # A signal to the user's program is raised only if the run was cancelled. With any other
    # outcome, the signal came too late to change anything.
    if outcome is Outcome.CANCELLED:
        always.add(ErrorSource.PROGRAM_SIGNAL)
    applies = dict.fromkeys(always.intersection(outside), True)
    if raises(outcome, state, check):
        applies |= {
            ErrorSource.TIMEOUT: outcome is Outcome.TIMED_OUT,
            ErrorSource.RESOURCE_LIMIT: outcome is Outcome.RESOURCE_LIMIT,
            ErrorSource.SPAWN: outcome is Outcome.SPAWN_FAILED,
            ErrorSource.OUTPUT_LIMIT: outcome is Outcome.OUTPUT_LIMIT,
            ErrorSource.CONNECTION: lost_stage(state) is not None,
            ErrorSource.FUNCTION: state.failed_stage in state.policy.functions,
            ErrorSource.EXIT_CODE: state.failed_stage is not None,
            ErrorSource.SYSTEM_CALL: ErrorSource.SYSTEM_CALL in outside,
            ErrorSource.CUT: cut_of_run(state) is not None,
        }
    return min((source for source, does in applies.items() if does), default=None)


def winning_interruption(interruptions: Sequence[BaseException]) -> BaseException:
    """Choose which exception to pass on, of those that came while a call was being stopped.

    That is the first one, unless the user has since asked for the whole program to end.
    """
    exits = [each for each in interruptions if isinstance(each, KeyboardInterrupt | SystemExit)]
    return exits[-1] if exits else interruptions[0]


# Retries


def may_retry(state: State, outcome: Outcome) -> bool:
    """Whether ``retry`` may start the command again after this run.

    It may do so only after the command's own failure or timeout, since any other error would just
    happen again. All of the local tree must also be known to be gone, or two attempts might run at
    once. A remote tree need not be: the next attempt's connection stops what is left of it before
    starting the program.
    """
    if not state.policy.has_attempts_left or state.cancelled:
        return False
    if _survivors(state) or _could_not_look(state):
        return False
    if outcome is Outcome.TIMED_OUT:
        return state.fired is not None and state.fired.clock is not Clock.BUDGET
    blamed = state.failed_stage
    return outcome is Outcome.FAILED and blamed is not None and blamed not in state.policy.functions


def retry_wait(made: int, backoff: int, max_backoff: int | None, jitter: float = 0) -> int:
    """Return how long to wait before the next attempt, when ``made`` attempts have been made.

    The wait doubles each time. ``jitter`` is the fraction of it that jitter takes off.
    """
    wait = backoff << min(made - 1, _MOST_DOUBLINGS)
    if max_backoff is not None:
        wait = min(wait, max(max_backoff, backoff))
    return wait - int(wait * jitter)


def retry_time(due: int, budget: Deadline | None) -> int:
    """Return when to make the next attempt: at ``due``, or sooner if the budget runs out first.

    In that case the attempt starts no process, and only reports that the budget has run out.
    """
    return due if budget is None else min(due, budget.expires_at)
