"""The decisions of a batch: which job may start next, and when to start no more."""

from collections.abc import Collection
from enum import Enum, auto
from heapq import heappop, heappush
from typing import Literal, NamedTuple, TypeAlias

from cuprum._core.deadlines import Clock, Deadline
from cuprum._core.state import Outcome

# When a batch stops starting runs, and the reason it gives.

Reason: TypeAlias = Literal["completed", "failure", "budget"]


class Tally(NamedTuple):
    """When a batch is to stop, and whether a failure or the clock has called for that yet."""

    stop_on_failure: bool | Literal["now"]
    stop_at: int | None
    found_failure: bool = False
    out_of_time: bool = False


def before_start(tally: Tally, now: int, budget: Deadline | None) -> Tally:
    """Note whether it is too late to start the next command."""
    too_late = (tally.stop_at is not None and now >= tally.stop_at) or (
        budget is not None and now >= budget.expires_at
    )
    return tally._replace(out_of_time=True) if too_late else tally


def after_run(tally: Tally, outcome: Outcome, fired: Deadline | None) -> Tally:
    if fired is not None and fired.clock is Clock.BUDGET:
        return tally._replace(out_of_time=True)
    # A dry run skips every command, and that is no failure.
    fine = outcome in (Outcome.SUCCEEDED, Outcome.SKIPPED)
    return tally if fine else tally._replace(found_failure=True)


def is_stopped(tally: Tally) -> bool:
    return tally.out_of_time or (tally.found_failure and bool(tally.stop_on_failure))


def stops_runs(tally: Tally) -> bool:
    """Whether the runs in flight are to be stopped too."""
    return tally.found_failure and tally.stop_on_failure == "now"


def reason(tally: Tally) -> Reason:
    """Running out of time never hides a failure that was found."""
    if not is_stopped(tally):
        return "completed"
    return "failure" if tally.found_failure else "budget"


# Which job of a batch may start next.
#
# Jobs are numbered as they are added, and a job can only follow earlier ones, so there is no cycle.
# Each is *waiting* for those that it follows, then *ready*, then *running*, and at last *ended*.
# One that follows a job which did not succeed goes straight from waiting to ended, and is
# *skipped*.
#
# Unlike the rest of the core, a schedule is changed in place. A copy at each step would make a
# batch take quadratic time. It still reads no clock and does nothing, so the same calls give the
# same answers.


class _Ending(Enum):
    """What the end of a job means to those that follow it."""

    SUCCESS = auto()
    DRY_RUN = auto()
    """It was only traced. Other jobs of a dry run may follow it, but no real one."""
    NO_SUCCESS = auto()


class Schedule:
    """The order of one batch. Each job and each of its dependencies is handled once."""

    def __init__(self, limit: int) -> None:
        self._free_places = limit
        self._endings: list[_Ending | None] = []
        self._followers: dict[int, list[int]] = {}
        self._unmet: dict[int, int] = {}
        """For each waiting job, how many of those that it follows have yet to end."""
        self._dry_runs: set[int] = set()
        self._ready: list[int] = []
        """A heap, so that jobs start in the order given wherever they can."""

    @property
    def has_room(self) -> bool:
        return self._free_places > 0

    def next_to_start(self) -> int | None:
        return self._ready[0] if self._ready and self.has_room else None

    def add(self, after: Collection[int], is_dry_run: bool) -> list[int]:
        """Add the next job. Return those that are skipped by this: itself, or none."""
        job = len(self._endings)
        self._endings.append(None)
        if is_dry_run:
            self._dry_runs.add(job)
        unended = [each for each in after if self._endings[each] is None]
        if any(self._rules_out(each, job) for each in after):
            self._endings[job] = _Ending.NO_SUCCESS
            return [job]
        for each in unended:
            self._followers.setdefault(each, []).append(job)
        self._wait_for(job, len(unended))
        return []

    def start_next(self) -> None:
        """The job that ``next_to_start`` names now takes a place."""
        heappop(self._ready)
        self._free_places -= 1

    def end(self, job: int, outcome: Outcome) -> list[int]:
        """A running job has ended. Return those that are skipped by this."""
        self._free_places += 1
        endings = {Outcome.SUCCEEDED: _Ending.SUCCESS, Outcome.SKIPPED: _Ending.DRY_RUN}
        self._endings[job] = endings.get(outcome, _Ending.NO_SUCCESS)
        ended = [job]
        for leader in ended:  # The list grows as we go, so a long chain needs no recursion.
            for follower in self._followers.pop(leader, ()):
                if (unmet := self._unmet.pop(follower, None)) is None:
                    continue  # Another failure has already had it skipped.
                if self._rules_out(leader, follower):
                    self._endings[follower] = _Ending.NO_SUCCESS
                    ended.append(follower)
                else:
                    self._wait_for(follower, unmet - 1)
        return ended[1:]

    def _wait_for(self, job: int, unmet: int) -> None:
        if unmet:
            self._unmet[job] = unmet
        else:
            heappush(self._ready, job)

    def _rules_out(self, leader: int, follower: int) -> bool:
        if self._endings[leader] is _Ending.DRY_RUN:
            return follower not in self._dry_runs
        return self._endings[leader] is _Ending.NO_SUCCESS
