import pytest

import cuprum
from cuprum.unittests.support import GENEROUS, SOON, linux_only, tuned_only

MB = 1_000_000
needs_proc = [linux_only, tuned_only]


def timed_out(run, target, is_as_wanted, clock="timeout", **options):
    """The error of a run that times out, with more time if a busy machine needs it."""
    for length in (SOON, 1.5, 4, GENEROUS):
        with pytest.raises(cuprum.TimeoutExpired) as caught:
            run(target, **{clock: length}, **options)
        if is_as_wanted(caught.value.result):
            break
    return caught.value


def exceeded(run, target, **limits):
    with pytest.raises(cuprum.LimitExceeded) as caught:
        run(target, limits=cuprum.Limits(**limits), timeout=25, check=False)
    assert caught.value.result.outcome is cuprum.Outcome.RESOURCE_LIMIT
    assert [caught.value.limit] == list(limits)
    return caught.value


def with_proc(test):
    for mark in needs_proc:
        test = mark(test)
    return test
