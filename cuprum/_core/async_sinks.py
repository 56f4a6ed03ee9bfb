"""Decides how long we go on awaiting an async sink, once a run's processes have gone.

The reducer has finished by then, and no longer keeps the run's deadline. But a sink that is stuck
must not keep the call from returning, and output that we give up must not pass for a success.
"""

from collections.abc import Sequence

from cuprum._core.deadlines import Deadline, TimeoutPayload
from cuprum._core.events import Cancelled, Stopped
from cuprum._core.requests import Request
from cuprum._core.state import Outcome, State, StopReason


def give_up_time(
    state: State, requests: Sequence[Request], finished_at: int, deadline: Deadline | None
) -> int | None:
    """Return when to cancel a sink that has not yet taken all the output, or None for never.

    If the caller has asked for a stop, or an exception is on its way, the sink gets ``drain`` for
    the child's last words. Otherwise the output is still wanted, and it has until the ``deadline``.
    """
    if _is_unwanted(state, requests):
        return finished_at + (state.policy.drain or 0)
    return None if deadline is None else deadline.expires_at


def after_giving_up(state: State, requests: Sequence[Request], deadline: Deadline | None) -> State:
    """Return the state from which the result is built, if a sink had to be cancelled.

    A failed exit code gives way to the timeout, since ``check=False`` would hide the lost output.
    """
    if deadline is None or _is_unwanted(state, requests):
        return state._replace(cause=state.cause or Outcome.CANCELLED)
    payload = TimeoutPayload(deadline, deadline.expires_at)
    return state._replace(cause=Outcome.TIMED_OUT, fired=deadline, payload=payload)


def _is_unwanted(state: State, requests: Sequence[Request]) -> bool:
    """Whether the caller has given up on the output: by an exception, or by calling ``stop``."""
    reasons = [each.reason for each in requests if isinstance(each, Stopped)]
    is_stopped = StopReason.EXCEPTION in reasons or StopReason.STOP_CALLED in reasons
    is_cancelled = any(isinstance(each, Cancelled) for each in requests)
    return state.cause is Outcome.TIMED_OUT or is_stopped or is_cancelled
