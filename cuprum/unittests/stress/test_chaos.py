import re
from pathlib import Path
from random import Random

from cuprum.unittests.stress.cases import ENTRY_POINTS
from cuprum.unittests.stress.harness import last_line_of
from cuprum.unittests.stress.jobs import Job
from cuprum.unittests.stress.promises import MARK
from cuprum.unittests.support import linux_only

pytestmark = linux_only


def test_the_promises_hold_in_a_short_soak():
    summary = last_line_of("chaos", "--runs", 800, "--seed", 1)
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
