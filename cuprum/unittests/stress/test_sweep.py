import re

import pytest

from cuprum.unittests.stress.harness import last_line_of
from cuprum.unittests.stress.scenarios import SCENARIOS
from cuprum.unittests.stress.sweep import BLOWS
from cuprum.unittests.support import linux_only

pytestmark = linux_only


def share_struck(*args, **options):
    """Some lines are reached only when a race goes one way, so a few places are missed."""
    struck, _, places = map(int, re.findall(r"\d+", last_line_of("sweep", *args, **options)))
    return struck / places


@pytest.mark.parametrize("scenario", ["atomic", "early"])
def test_the_promises_hold_at_a_sample_of_lines(scenario):
    assert share_struck(scenario, "--sample", 15) >= 0.75


@pytest.mark.slow
@pytest.mark.timeout(1240)
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("blow", BLOWS)
def test_the_promises_hold_at_every_line(scenario, blow):
    assert share_struck(scenario, "--blow", blow, timeout=1200) >= 0.75
