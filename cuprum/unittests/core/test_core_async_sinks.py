"""How long an async sink is awaited after the run, and what it means to give up on one."""

import pytest

from cuprum._core.async_sinks import after_giving_up, give_up_time
from cuprum._core.deadlines import TimeoutPayload
from cuprum._core.events import Cancelled, Stopped, WindDown
from cuprum._core.state import Outcome, StopReason
from cuprum.unittests.core.test_core_examples import MS, TIMEOUT, Run

RAISING = [Cancelled(0), Stopped(0, StopReason.EXCEPTION), Stopped(0, StopReason.STOP_CALLED)]
NOT_RAISING = [[], [Stopped(0, StopReason.END_OF_BLOCK)], [WindDown(0)]]


def ended(cause=None, **policy):
    return Run(**policy).state._replace(cause=cause)


@pytest.mark.parametrize("asked", NOT_RAISING)
def test_a_sink_has_until_the_deadline_while_its_output_is_wanted(asked):
    assert give_up_time(ended(), asked, 7 * MS, TIMEOUT) == 10_000 * MS
    assert give_up_time(ended(), asked, 7 * MS, None) is None


@pytest.mark.parametrize(("drain", "until"), [(500 * MS, 507 * MS), (None, 7 * MS)])
def test_a_sink_has_only_drain_once_an_exception_is_on_its_way(drain, until):
    assert give_up_time(ended(Outcome.TIMED_OUT, drain=drain), [], 7 * MS, TIMEOUT) == until
    for request in RAISING:
        assert give_up_time(ended(drain=drain), [WindDown(0), request], 7 * MS, None) == until


@pytest.mark.parametrize("cause", [None, Outcome.FAILED])
def test_output_given_up_at_the_deadline_makes_a_timeout_even_of_a_failure(cause):
    state = after_giving_up(ended(cause), [], TIMEOUT)
    assert (state.cause, state.fired) == (Outcome.TIMED_OUT, TIMEOUT)
    assert state.payload == TimeoutPayload(TIMEOUT, 10_000 * MS)


@pytest.mark.parametrize("asked", RAISING)
def test_output_given_up_for_an_exception_is_no_success_and_hides_no_earlier_cause(asked):
    assert after_giving_up(ended(), [asked], TIMEOUT) == ended(Outcome.CANCELLED)
    assert after_giving_up(ended(Outcome.FAILED), [asked], TIMEOUT) == ended(Outcome.FAILED)


def test_output_given_up_with_no_deadline_is_no_success():
    assert after_giving_up(ended(), [], None) == ended(Outcome.CANCELLED)
