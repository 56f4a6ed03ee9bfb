"""The decisions of a batch: when to start no more runs, and which job may start next.

The ``Tally`` and the functions that take one answer the first question, and the ``Schedule``
answers the second. In this file a *job* is one item of a batch, and not a background process. A job
*follows* the jobs that have to succeed before it may start.
"""

from collections.abc import Collection
from heapq import heappop, heappush
from typing import Literal, NamedTuple, TypeAlias

from cuprum._core.deadlines import Clock, Deadline, soonest
from cuprum._core.state import Outcome

# When to start no more runs

Reason: TypeAlias = Literal["completed", "failure", "budget"]
"""Why a batch ended, as its result reports it."""


class Tally(NamedTuple):
    """The conditions on which a batch stops starting runs, and whether any has been met yet."""

    stop_on_failure: bool | Literal["now"]
    """Whether a failure stops the batch. ``"now"`` also stops the runs that are under way."""
    stop_at: int | None
    """The time from which no more runs are started, if there is one."""
    found_failure: bool = False
    out_of_time: bool = False


def before_start(tally: Tally, now: int, budget: Deadline | None) -> Tally:
    """Note whether it is too late to start the next command."""
    stop_at = soonest(tally.stop_at, None if budget is None else budget.expires_at)
    return tally if stop_at is None or now < stop_at else tally._replace(out_of_time=True)


def after_run(tally: Tally, outcome: Outcome, fired: Deadline | None) -> Tally:
    """Note how one run has ended. ``fired`` is the time limit that ended it, if any did.

    A run that was ended by the budget does not count as a failure. The batch has run out of time.
    """
    if fired is not None and fired.clock is Clock.BUDGET:
        return tally._replace(out_of_time=True)
    # A dry run skips every command, and that is no failure.
    fine = outcome in (Outcome.SUCCEEDED, Outcome.SKIPPED)
    return tally if fine else tally._replace(found_failure=True)


def is_stopped(tally: Tally) -> bool:
    """Whether the batch is to start no more runs."""
    return tally.out_of_time or (tally.found_failure and bool(tally.stop_on_failure))


def stops_runs(tally: Tally) -> bool:
    """Whether the runs in flight are to be stopped too."""
    return tally.found_failure and tally.stop_on_failure == "now"


def reason(tally: Tally) -> Reason:
    """Say why the batch ended. If it both found a failure and ran out of time, the failure wins."""
    if not is_stopped(tally):
        return "completed"
    return "failure" if tally.found_failure else "budget"


# Which job may start next


class Schedule:
    """Decides the order in which the jobs of one batch start, with at most ``limit`` at a time.

    Jobs are numbered as they are added. A job can only follow earlier ones, so there can be no
    cycle. Each job is first *waiting* for the jobs that it follows, then *ready*, then *running*,
    and at last *ended*. If a job that it follows does not succeed, it goes straight from waiting to
    ended, and is *skipped*.

    Unlike the other states in the core, a schedule is changed in place, because a copy at each step
    would make a batch take quadratic time. It still reads no clock and does no I/O, so the same
    calls always give the same answers.
    """

    def __init__(self, limit: int) -> None:
        self._free_places = limit
        """How many more jobs may be running at once."""
        self._is_dry_run: list[bool] = []
        self._outcomes: list[Outcome | None] = []
        """How each job ended, by its number. The entry is None until the job has ended."""
        self.skipped_for: dict[int, int] = {}
        """For each job that was skipped, the job that it follows and that did not succeed."""
        self._followers: dict[int, list[int]] = {}
        """For each job that has not ended, the jobs that follow it."""
        self._unmet: dict[int, int] = {}
        """For each waiting job, how many of the jobs that it follows have yet to end."""
        self._ready: list[int] = []
        """The jobs that may start. This is a heap, so that the one that was added first starts
        first."""

    @property
    def has_room(self) -> bool:
        return self._free_places > 0

    def next_to_start(self) -> int | None:
        """Return the number of the job that should start now, or None if none can."""
        return self._ready[0] if self._ready and self.has_room else None

    def add(self, after: Collection[int], is_dry_run: bool) -> list[int]:
        """Add the next job, which follows the jobs in ``after``.

        Return the jobs that are skipped as a result, which is either the new job or none.
        """
        job = len(self._outcomes)
        self._outcomes.append(None)
        self._is_dry_run.append(is_dry_run)
        self._wait_for(job, len(after))
        for leader in after:
            self._followers.setdefault(leader, []).append(job)
        return self._tell_followers([each for each in after if self._outcomes[each] is not None])

    def start_next(self) -> None:
        """Record that the job which ``next_to_start`` returned is running."""
        heappop(self._ready)
        self._free_places -= 1

    def end(self, job: int, outcome: Outcome) -> list[int]:
        """Record that a running job has ended. Return the jobs that are skipped as a result."""
        self._free_places += 1
        self._outcomes[job] = outcome
        return self._tell_followers([job])

    def _tell_followers(self, ended: list[int]) -> list[int]:
        """Act on the end of these jobs, and return the jobs that are skipped as a result."""
        count = len(ended)
        for leader in ended:  # The list grows as we go, so a long chain needs no recursion.
            for follower in self._followers.pop(leader, ()):
                if (unmet := self._unmet.pop(follower, None)) is None:
                    continue  # This follower was already skipped, for another job's failure.
                if self._allows(leader, follower):
                    self._wait_for(follower, unmet - 1)
                else:
                    self._outcomes[follower], self.skipped_for[follower] = Outcome.SKIPPED, leader
                    ended.append(follower)
        return ended[count:]

    def _wait_for(self, job: int, unmet: int) -> None:
        """Have ``job`` wait for ``unmet`` more jobs to end, or make it ready if that is zero."""
        if unmet:
            self._unmet[job] = unmet
        else:
            heappush(self._ready, job)

    def _allows(self, leader: int, follower: int) -> bool:
        """Whether ``leader`` has ended in such a way that ``follower`` may start.

        A job of a dry run did nothing, so only another job of a dry run may follow it.
        """
        if self._outcomes[leader] is Outcome.SKIPPED:
            return self._is_dry_run[follower] and leader not in self.skipped_for
        return self._outcomes[leader] is Outcome.SUCCEEDED
