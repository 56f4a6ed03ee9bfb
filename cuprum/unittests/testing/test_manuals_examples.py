"""The manual's own examples hold up under every fault."""

import gzip
import json
import re
from contextlib import chdir

from cuprum import Secret, Via, run_sync, scope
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


def test_a_deploy_switches_only_to_a_whole_release_that_was_migrated_once(tmp_path):
    deploy, config = load("deploy").deploy, tmp_path / "app.conf"
    config.write_text("debug = no\n")

    def scenario(world):
        def step(name, wanted=""):
            return lambda call: done.append((name, call)) or Script().expect(wanted).sleep(5)

        done = []
        world.on("git", script=Script().out("a whole archive."))
        world.on("/bin/sh", "-c", re.compile("mkdir.*"), script=step("unpack", "archive."))
        world.on("/bin/sh", "-c", re.compile("cat > .*"), script=step("configure", "no\n"))
        world.on("./migrate", script=step("migrate"))
        world.on("ln", script=step("switch"))
        try:
            with scope(timeout=300):
                deploy("v2", config, "/srv/app", ["web1", "web2"], Secret("url"))
            assert len(done) == 7 and not world.faults
        finally:
            names = [name for name, _ in done]
            well_done = sorted(name for name, call in done if call.returncode == 0)
            assert names.count("migrate") <= 1
            if "migrate" in names:
                assert well_done.count("unpack") == well_done.count("configure") == 2
            assert "switch" not in names or "migrate" in well_done

    every_fault(scenario)


def test_a_remote_file_is_matched_by_its_command_and_has_its_input_recorded(cuprum_world):
    with Via.ssh("web1").connect() as web:
        write = (root := web.then(Via.sudo())).write_file("/etc/app.conf", mode=0o640)
        cuprum_world.on(write, script=Script())
        run_sync(write, input="config")
    (call,) = cuprum_world.calls
    assert (call.via, call.stdin) == (root, b"config")
