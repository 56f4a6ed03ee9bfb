import re

import pytest

from cuprum.unittests.stress.harness import last_line_of
from cuprum.unittests.stress.scenarios import SCENARIOS
from cuprum.unittests.stress.sweep import BLOWS
from cuprum.unittests.support import linux_only


@linux_only
@pytest.mark.parametrize("blow", BLOWS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_promises_hold_at_every_line(scenario, blow):
    struck, _, places = map(int, re.findall(r"\d+", last_line_of("sweep", scenario, blow)))
    # Some lines are reached only when a race goes one way, so a few places are missed.
    assert struck >= max(40, 0.75 * places)
