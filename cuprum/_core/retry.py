"""Whether a run that went wrong is tried again, and when."""

from cuprum._core.state import Outcome, State
from cuprum._core.timeouts import Clock, Deadline

_MOST_DOUBLINGS = 40


def may_retry(state: State, outcome: Outcome, made: int, attempts: int) -> bool:
    """Only after a command's own failure or timeout. Anything else would only happen again."""
    if made >= attempts or state.cancelled:
        return False
    if outcome is Outcome.TIMED_OUT:
        return state.fired is not None and state.fired.clock is not Clock.BUDGET
    blamed = state.failed_stage
    return outcome is Outcome.FAILED and blamed is not None and blamed not in state.policy.functions


def retry_time(ended_at: int, made: int, backoff: int, budget: Deadline | None) -> int:
    """A budget that runs out cuts the wait short. The next attempt then reports that, and starts
    nothing."""
    due = ended_at + (backoff << min(made - 1, _MOST_DOUBLINGS))
    return due if budget is None else min(due, budget.expires_at)
