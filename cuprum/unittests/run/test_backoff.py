"""The waits between attempts, on the simulator's clock."""

import random
from itertools import pairwise

import pytest

from cuprum import Retry, run_sync
from cuprum.testing import Script


def waits(world, retry):
    run_sync(Script().exit(1).command(), retry=retry, check=False)
    return [later.started_at - call.started_at for call, later in pairwise(world.calls)]


@pytest.mark.parametrize(
    ("retry", "expected"),
    [
        (Retry(10), [1, 2, 4, 8, 16, 32, 60, 60, 60]),
        (Retry(4, backoff=2, max_backoff=5), [2, 4, 5]),
        (Retry(3, backoff=300), [300, 300]),
        (Retry(4, backoff=50, max_backoff=None), [50, 100, 200]),
    ],
)
def test_the_wait_stops_doubling(cuprum_world, retry, expected):
    assert waits(cuprum_world, retry) == expected


def test_jitter_shortens_each_wait_by_its_own_amount(cuprum_world):
    state = random.getstate()
    seen = waits(cuprum_world, Retry(80, backoff=8, max_backoff=8, jitter=0.25))
    assert 6 <= min(seen) < 6.5 < 7.5 < max(seen) <= 8 and random.getstate() == state


@pytest.mark.parametrize(
    "options",
    [{"jitter": 2}, {"jitter": float("nan")}, {"jitter": True}, {"max_backoff": -1}],
)
def test_the_values_are_checked(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Retry(2, **options)
