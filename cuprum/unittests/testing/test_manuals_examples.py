"""The manual's own examples hold up under every fault."""

import gzip
import json
from contextlib import chdir

from cuprum.testing import Script, every_fault
from cuprum.unittests.test_examples import load


def test_a_backup_is_the_old_one_or_a_whole_new_one(tmp_path):
    backup, archive = load("backup").backup, tmp_path / "backup.gz"

    def scenario(world):
        world.on("pg_dump", script=Script().out("ada@example.org\n").sleep(600).out("end\n"))
        world.pass_through("gzip")
        archive.write_bytes(gzip.compress(b"old"))
        expected = b"old"
        try:
            backup("shop", archive)
            expected = b"redacted@example.invalid\nend\n"
        finally:
            assert gzip.decompress(archive.read_bytes()) == expected
            assert list(tmp_path.iterdir()) == [archive]

    every_fault(scenario)


def test_the_ci_runner_reports_only_what_happened(tmp_path):
    runner, jobs = load("ci_runner"), tmp_path / "jobs"
    jobs.write_text("lint: lint\nbuild: build\ntest < build: test\nship < lint test: ship\n")

    def scenario(world):
        world.on("bash", script=Script().out("working\n").sleep(60))
        runner.REPORT.write_text("stale")
        try:
            code = runner.main(jobs)
        except KeyboardInterrupt:
            assert not runner.REPORT.exists()
            raise
        passed = {each.argv[-1] for each in world.calls if each.returncode == 0}
        report = json.loads(runner.REPORT.read_text())
        assert {each["label"] for each in report if each["outcome"] == "succeeded"} == passed
        assert (code == 0) == (len(passed) == 4)
        assert "ship" not in passed or len(passed) == 4

    with chdir(tmp_path):
        every_fault(scenario)
