import re
from pathlib import Path
from random import Random

import pytest

from cuprum.unittests.stress.cases import ENTRY_POINTS
from cuprum.unittests.stress.harness import last_line_of
from cuprum.unittests.stress.jobs import Job
from cuprum.unittests.stress.promises import MARK
from cuprum.unittests.support import linux_only

pytestmark = linux_only


@pytest.mark.slow
@pytest.mark.timeout(7240)
def test_the_promises_hold_in_a_soak():
    summary = last_line_of("chaos", "--runs", 100_000, "--seed", 1, timeout=7200)
    endings = {"succeeded", "failed", "timed_out", "output_limit", "spawn_failed", "stopped"}
    seen = set(re.findall(r"(\S+)=\d+", summary))
    assert seen >= {*ENTRY_POINTS, *endings, "cancelled", "interrupted"}


def test_the_soak_uses_every_option(tmp_path, monkeypatch):
    monkeypatch.setenv(MARK, "unused")
    monkeypatch.setattr("os.geteuid", lambda: 0)
    api = Path(__file__).parents[1].joinpath("public_api.txt").read_text()
    jobs = [Job(Random(number), "word", tmp_path) for number in range(1000)]
    used = {name for job in jobs for name in job.options}
    assert used == set(re.findall(r"^option (\w+)", api, re.MULTILINE))
