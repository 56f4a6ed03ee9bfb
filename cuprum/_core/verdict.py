"""What is recorded of a finished run, and what follows from it: a commit, an error or a retry."""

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
    RemoteEnd,
    RemoteTree,
    StagePhase,
    State,
    TreePhase,
)

_MOST_DOUBLINGS = 40


class Commit(Enum):
    """How far putting a run's atomic files in place has got."""

    NOT_TRIED = auto()
    UNFINISHED = auto()
    """If a run ends at this step, an interruption has cut its commit short or thrown it away."""
    DONE = auto()


class Verdict(NamedTuple):
    """The judged facts of a run, from which its result is built."""

    outcome: Outcome
    returncode: int | None = None
    late: bool = False
    truncated: bool = False
    survivors: tuple[int, ...] = ()
    search_failed: bool = False
    leftovers: tuple[int, ...] = ()


def verdict(
    state: State,
    requests: Sequence[Request] = (),
    dropped: int = 0,
    commit: Commit = Commit.NOT_TRIED,
) -> Verdict:
    """Judge a finished run, of whose output ``dropped`` bytes were read and not kept.

    The caller's side can lag behind the processes: a sink may fail after they have all exited. So
    ``requests`` counts here even where it came too late for the reducer.
    """
    outcome = _outcome(state, requests, commit)
    untouched = not any(stage.terminated for stage in state.stages[: state.policy.last + 1])
    by_itself = untouched and outcome in (Outcome.SUCCEEDED, Outcome.FAILED)
    abandoned = state.waiter_left or any(isinstance(each, Cancelled) for each in requests)
    blamed = state.policy.last if state.failed_stage is None else state.failed_stage
    return Verdict(
        outcome,
        state.stages[blamed].returncode,
        late=state.overran or (by_itself and abandoned),
        truncated=bool(dropped or cut_outputs(state) or cut_off_a_job(state)),
        survivors=_survivors(state),
        search_failed=_could_not_look(state) or bool(unconfirmed_stages(state)),
        leftovers=tuple(sorted({*state.tree.terminated, *state.tree.killed})) if untouched else (),
    )


def _survivors(state: State) -> tuple[int, ...]:
    unreaped = [s.pid for s in state.stages if s.phase is StagePhase.ABANDONED and s.pid]
    return (*unreaped, *state.tree.strays)


def _could_not_look(state: State) -> bool:
    tree = state.tree
    return tree.unidentified or (tree.phase is TreePhase.ABANDONED and not tree.searched)


def _remote_ends(state: State) -> dict[int, RemoteEnd]:
    """Of each remote stage that was started. Nothing is known of one that we gave up waiting
    for."""
    stages = {index: state.stages[index] for index in state.policy.remote}
    unknown = RemoteEnd(RemoteTree.UNCONFIRMED)
    return {
        index: stage.remote or unknown for index, stage in stages.items() if stage.pid is not None
    }


def unconfirmed_stages(state: State) -> list[int]:
    """The remote stages of which something may be running that should not be.

    A stage that ends by itself may leave daemons, and its connection is then closed. If the run is
    ended early after that, they should go too, but we can no longer reach them.
    """
    if not state.policy.remote:
        return []
    must_all_go = state.tree.scope is CleanupScope.EVERYTHING
    fine = (RemoteTree.GONE,) if must_all_go else (RemoteTree.GONE, RemoteTree.LEFT)
    return [index for index, end in _remote_ends(state).items() if end.tree not in fine]


def lost_stage(state: State) -> int | None:
    """A remote stage whose connection failed before we had told it to stop."""
    for index, end in _remote_ends(state).items():
        if (end.lost or end.refused) and not state.stages[index].terminated:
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
    """``check=False`` excuses a process's exit code, and nothing else. A function has no code."""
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
    """An exception that was not the system's landed in the launch."""
    SUPERVISOR_CRASH = auto()
    HOST_SIGNAL = auto()
    """The program was told to stop, inside ``handle_signals``."""
    TIMEOUT = auto()
    RESOURCE_LIMIT = auto()
    SPAWN = auto()
    OUTPUT_LIMIT = auto()
    CONNECTION = auto()
    FUNCTION = auto()
    EXIT_CODE = auto()
    SYSTEM_CALL = auto()
    """One failed on the supervisor's side."""
    CUT = auto()


def error_source(
    state: State, outcome: Outcome, check: bool, outside: Collection[ErrorSource]
) -> ErrorSource | None:
    """Which error the caller is to get, if any.

    ``outside`` has those of the first four, and ``SYSTEM_CALL``, that have happened. The reducer
    knows of none of them by name.
    """
    always = {ErrorSource.USER_CODE, ErrorSource.SIGNAL_HANDLER, ErrorSource.SUPERVISOR_CRASH}
    if outcome is Outcome.CANCELLED:  # Otherwise the signal came too late to change anything.
        always.add(ErrorSource.HOST_SIGNAL)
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
    """Of the exceptions that came while a call was being stopped, the one to pass on.

    That is the first, unless the user has since asked for the whole program to end.
    """
    exits = [each for each in interruptions if isinstance(each, KeyboardInterrupt | SystemExit)]
    return exits[-1] if exits else interruptions[0]


# Retries


def may_retry(state: State, outcome: Outcome) -> bool:
    """Only after a command's own failure or timeout. Anything else would only happen again.

    And only if all of its local tree is known to be gone, or two attempts might run at once. What
    is left of a remote tree is stopped by the next attempt's connection, before its program starts.
    """
    if not state.policy.has_attempts_left or state.cancelled:
        return False
    if _survivors(state) or _could_not_look(state):
        return False
    if outcome is Outcome.TIMED_OUT:
        return state.fired is not None and state.fired.clock is not Clock.BUDGET
    blamed = state.failed_stage
    return outcome is Outcome.FAILED and blamed is not None and blamed not in state.policy.functions


def retry_wait(made: int, backoff: int, max_backoff: int | None, random_cut: float = 0) -> int:
    """The wait after that many attempts. ``random_cut`` is the share that jitter takes off."""
    wait = backoff << min(made - 1, _MOST_DOUBLINGS)
    if max_backoff is not None:
        wait = min(wait, max(max_backoff, backoff))
    return wait - int(wait * random_cut)


def retry_time(due: int, budget: Deadline | None) -> int:
    """A budget that runs out cuts the wait short. The next attempt then reports that, and starts
    nothing."""
    return due if budget is None else min(due, budget.expires_at)
