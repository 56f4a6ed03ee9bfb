"""When a batch stops starting runs, and the reason it gives."""

from typing import Literal, NamedTuple, TypeAlias

from cuprum._core.state import Outcome
from cuprum._core.timeouts import Clock, Deadline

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
