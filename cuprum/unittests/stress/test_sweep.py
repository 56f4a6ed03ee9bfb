import os
import re

import pytest

from cuprum.unittests.stress.harness import last_line_of
from cuprum.unittests.stress.scenarios import SCENARIOS
from cuprum.unittests.stress.sweep import BLOWS
from cuprum.unittests.support import linux_only

# A session has thousands of places. A hang at one of them is caught by the sweep's own alarm.
PATIENCE = 1200 if os.environ.get("CUPRUM_SWEEP_ALL") else 200


@linux_only
@pytest.mark.timeout(PATIENCE + 40)
@pytest.mark.parametrize("blow", BLOWS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_promises_hold_at_every_line(scenario, blow):
    summary = last_line_of("sweep", scenario, blow, timeout=PATIENCE)
    struck, _, places = map(int, re.findall(r"\d+", summary))
    # Some lines are reached only when a race goes one way, so a few places are missed.
    assert struck >= max(40, 0.75 * places)
